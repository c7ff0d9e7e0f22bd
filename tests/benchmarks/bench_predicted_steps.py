"""Predicted step times and peak memory against measured ones, on the steps that no figure was fitted to.

It judges the measurements in measured/steps.csv. On an accelerator, it also measures the steps again. The trivial
guess is the median MFU of the chip's fitted steps.
"""

import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import mean, median

from runner import api
from runner.predict.footprint import RUNTIME_BYTES
from runner.predict.job import Job
from runner.predict.step import count_step, predict
from tests.benchmarks import measurements
from tests.benchmarks.harness import Comparison
from tests.benchmarks.predicted_steps import FITTED, HELD_OUT, MODES, overrides_of, recipe_of

# Mean and worst error of the time, and mean error of the memory.
TARGETS = {"eager": (4, 10, 1), "fused": (6, None, 4)}
LEAST_ROOM = 1.04
"""No step has run in less than this many times its peak."""


def predicted(step):
    job = Job(compiled=step["mode"] != "eager", fused=step["mode"] == "fused")
    return predict(recipe_of(step["name"]), measurements.preset(step["soc"]), job, counted(step["name"]))


@cache
def counted(name):
    return count_step(recipe_of(name))


def flops(name):
    return counted(name).flops.model


def judge(title, steps):
    soc, mode = steps[0]["soc"], steps[0]["mode"]
    known = [each for each in measurements.steps() if each["name"] in FITTED and each["soc"] == soc]
    known = [each for each in known if each["mode"] == mode] or known
    rate = median(flops(each["name"]) / each["seconds"] for each in known) if known else None
    times, sizes, guesses, outside, short = [], [], {}, 0, 0
    for step in steps:
        name, seconds, prediction = step["name"], step["seconds"], predicted(step)
        times.append(100 * (prediction.seconds / seconds - 1))
        sizes.append(100 * (prediction.peak_memory / step["allocated"] - 1))
        guesses[name] = 100 * abs(flops(name) / rate / seconds - 1) if rate else float("nan")
        outside += not prediction.low <= seconds <= prediction.high
        short += prediction.needed_memory - RUNTIME_BYTES["cuda"] < LEAST_ROOM * step["allocated"]
        memory = f"{step['allocated'] / 2**30:6.2f} GiB {sizes[-1]:+6.1f}%"
        print(f"  {name:<20} {1e3 * seconds:7.1f} ms {times[-1]:+6.1f}%  {memory}", flush=True)
    usual, worst, memory = TARGETS[mode]
    title, guess = f"{title} {soc}, {mode}, {len(steps)} steps", mean(guesses.values())
    yield Comparison(f"{title}: time (trivial guess {guess:.0f}%)", mean(map(abs, times)), unit="%", target=usual)
    yield Comparison(f"{title}: worst time", max(map(abs, times)), unit="%", target=worst)
    yield Comparison(f"{title}: outside the range", 100 * outside / len(steps), unit="%", target=10)
    yield Comparison(f"{title}: peak memory", mean(map(abs, sizes)), unit="%", target=memory)
    yield Comparison(f"{title}: `fits` leaves too little room", short, unit="", target=0)


def measured_here(device, name, mode, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        settings = [*overrides_of(name), *MODES[mode], f"device={device}", "benchmark.profile=false", *overrides]
        result = api.run(settings, Path(folder) / "run")
    assert result["status"] == "ok", result["error"]
    case, chip = result["cases"][0], result["presets"]["detected"]
    assert chip, "This device has no preset, so there is nothing to predict."
    times = {"seconds": case["seconds"]["median"], "allocated": case["peak_memory"]}
    return {"soc": chip["name"], "mode": mode, "name": name} | times


def measure(device):
    stored = defaultdict(list)
    for step in measurements.steps():
        stored[step["soc"], step["mode"]] += [step] * (step["name"] in HELD_OUT)
    for steps in filter(None, stored.values()):
        yield from judge("stored", steps)
    for mode in TARGETS if device != "cpu" else ():
        yield from judge("this", [measured_here(device, name, mode) for name in HELD_OUT])
