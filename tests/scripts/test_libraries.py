"""Real training libraries. Each step's FLOPs are set against a count of that very batch."""

import pytest

from runner import api
from runner.stages.flops import count
from tests.scripts.programs import libraries

BATCHES = 40
JOBS = [
    ("trainer", "llama", "padded"),
    ("trainer", "lora", "packed"),
    ("accelerate", "moe", "padded"),
    ("lightning", "llama", "packed"),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("library", "kind", "batching"), JOBS)
def test_each_step_is_followed_and_no_bit_changes(tmp_path, library, kind, batching, device):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    bare = libraries.train(library, kind, batching, BATCHES, device)
    with api.measure(tmp_path) as result:
        measured = libraries.train(library, kind, batching, BATCHES, device)
    assert result["status"] == "ok", result["error"]
    # A GPU's attention and scatters add in no fixed order.
    assert measured == bare or device == "cuda"

    case, model, rows = result["cases"][0], libraries.build(kind), libraries.documents(BATCHES)
    batches = [rows[at : at + libraries.BATCH] for at in range(0, len(rows), libraries.BATCH)]
    together = 2 if library == "accelerate" else 1
    assert case["job"]["steps"] == BATCHES // together
    assert len(case["steps"]) >= case["job"]["steps"] // 2
    for step in case["steps"]:
        own = batches[(step["number"] - 1) * together : step["number"] * together]
        inputs = list(map(getattr(libraries, batching), own))
        truth = count(lambda inputs=inputs: [model(**each).loss.backward() for each in inputs])
        assert step["estimated"] and step["flops"] == pytest.approx(truth.model, rel=0.001)
        assert step["tokens"] == sum(len(row) for batch in own for row in batch)
    assert ("padding" in case["losses"]) == (batching == "padded")
    assert library == "accelerate" or {"evaluation", "checkpoint"} <= case["job"]["parts"].keys()
