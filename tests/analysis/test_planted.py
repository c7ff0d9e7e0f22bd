"""A quick sample of the planted causes. It checks what the profile shows, and no time."""

import pytest
import torch

from runner import api
from tests.analysis import planted

WIDTH, LAYERS, STEPS = 32, 2, 12


@pytest.fixture
def profiles(tmp_path):
    def measure(cause):
        jobs = planted.twins(cause, WIDTH, slow_seconds=0.01)
        return [planted.measure(job, "cpu", tmp_path / str(number), STEPS) for number, job in enumerate(jobs)]

    return measure


@pytest.mark.parametrize(
    ("cause", "where"),
    [
        ("unfused_attention", "model.layers.*.self_attn"),
        ("dense_mask", "model.layers.*.self_attn"),
        ("recompute", "model.layers.*"),
        ("optimizer", "(optimizer)"),
    ],
)
def test_a_cause_shows_in_its_place_and_not_in_the_twin(profiles, cause, where):
    sick, healthy = (case["profile"]["suspects"] for case in profiles(cause))
    assert sick[cause]["where"].startswith(where)
    assert {"unfused_attention", "dense_mask", "recompute", "optimizer"} & sick.keys() == {cause}
    assert cause not in healthy
    if cause == "unfused_attention":
        # Two products forward and four backward, over the pairs that a causal mask leaves.
        assert sick[cause]["flops"] == pytest.approx(LAYERS * 6 * 2 * WIDTH * (128 * 129 // 2), rel=0.01)


@pytest.mark.parametrize(("lengths", "recompiles"), [((4, 4, 4, 5, 4, 6, 7, 4, 4, 4), 3), ((4, 5, *[4] * 8), 0)])
def test_a_script_is_told_of_its_recompiles(tmp_path, lengths, recompiles):
    torch.compiler.reset()
    model = torch.compile(torch.nn.Linear(4, 4), backend="aot_eager", dynamic=False)
    model(torch.ones(4, 4)).sum().backward()
    with api.measure(tmp_path / "run", ["workload.profile=false"]) as result:
        for length in lengths:
            model(torch.ones(length, 4)).sum().backward()
    (case,) = result["cases"]
    assert case["job"]["recompiles"] == recompiles
    assert (case["job"]["recompile_seconds"] > 0) == bool(recompiles)
