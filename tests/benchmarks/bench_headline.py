"""The README's rows for llama_1b: the step and the time to the first one, for one configuration and for an expert's.

The cold compiles run side by side. The warm starts and the timed steps take turns, each alone on the device. On a CPU
the model is its stand-in, nothing is fused, and no target applies.
"""

import math
import statistics
import tempfile
from pathlib import Path

from tests.benchmarks.compile_trial import HAND, SIDES, Trial
from tests.benchmarks.harness import Comparison

TURNS = 3
FUSED_OPS = {"attention_inputs", "feed_forward", "linear_cross_entropy"}


def start_both(folder, state, overrides):
    trials = [
        Trial(side, folder / f"{state}{index}", folder / f"caches{index}", overrides, times_steps=state == "warm")
        for index, side in enumerate(SIDES)
    ]
    for trial in trials:
        trial.wait_at_gate()
    return trials


def first_steps(state, ours, hand, target):
    what = f"llama_1b, first step, {state} ({ours.kernel_seconds:.3g} s of ours for the kernels)"
    yield Comparison(what, ours.first_step, hand.first_step, HAND, target=target)
    whole = [trial.case["seconds_to_gate"] + trial.first_step for trial in (ours, hand)]
    yield Comparison(f"llama_1b, first step, {state}, with the imports", *whole, HAND, target=target)


def mfu_of(trial, seconds):
    chip = trial.result["presets"]["detected"]
    return f"{trial.case['flops']['model'] / seconds / chip['peak']['bf16']['value']:.3f}" if chip else "unknown"


def measure(device, *overrides):
    overrides, target = (
        [f"device={device}", "workload=llama_1b", "dtype=bf16", *overrides],
        None if device == "cpu" else 1,
    )
    with tempfile.TemporaryDirectory() as name:
        cold = start_both(Path(name), "cold", overrides)
        for trial in cold:
            trial.open_gate()
        yield from first_steps("cold", *cold, target and 2)
        ours, hand = warm = start_both(Path(name), "warm", overrides)
        # The first turn is the warm start.
        for trial in warm * (1 + TURNS):
            trial.open_gate()
            trial.wait_at_gate()
        yield from first_steps("warm", ours, hand, target)
    ran = {swap["op"] for swap in ours.case["swaps"] if swap["ran"]}
    assert device == "cpu" or ran >= FUSED_OPS, ours.case["not_swapped"]
    assert math.isclose(ours.case["loss"], hand.case["loss"], rel_tol=0.01)
    seconds = [statistics.median(trial.case["turns"]) for trial in warm]
    what = f"llama_1b, forward and backward (MFU {' and '.join(map(mfu_of, warm, seconds))})"
    yield Comparison(what, *(1e3 * each for each in seconds), HAND, unit="ms", target=target)
