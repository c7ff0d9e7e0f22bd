"""Real training libraries. Each step's FLOPs are set against a count of that very batch."""

import pytest
import transformers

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


def encoder_decoder():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def sliding_window():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.MistralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, sliding_window=12)
    return transformers.MistralForCausalLM(config)


@pytest.mark.parametrize("build", [encoder_decoder, sliding_window])
def test_other_forms_of_attention_are_followed(tmp_path, build):
    model, rows = build(), libraries.documents(BATCHES)
    batches = [libraries.padded(rows[at::BATCHES]) for at in range(BATCHES)]
    if build is encoder_decoder:
        batches = [batch | {"labels": other["labels"]} for batch, other in zip(batches, batches[::-1], strict=True)]
    with api.measure(tmp_path) as result:
        for batch in batches:
            model(**batch).loss.backward()
    steps = result["cases"][0]["steps"]
    assert len(steps) >= BATCHES // 2
    for step in steps[-8:]:
        truth = count(lambda batch=batches[step["number"] - 1]: model(**batch).loss.backward())
        assert step["flops"] == pytest.approx(truth.model, rel=0.001)
