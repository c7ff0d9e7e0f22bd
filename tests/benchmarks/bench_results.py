"""How fast compare, report and archive are, and how often compare is right about real repeated runs."""

import json
import shutil
import subprocess
import sys
import tempfile
from itertools import combinations, permutations, product
from pathlib import Path
from statistics import fmean

from runner.analysis.comparison import compare
from runner.analysis.gate import gate_failures
from runner.analysis.pairing import Side
from runner.analysis.significance import Rule
from runner.results.reader import open_stored
from tests.benchmarks.harness import Comparison, seconds_of

LAYERS, PLANTED_LAYERS = 10, 11
RUNS_A_SIDE = 10
SWEEPS, RUNS_IN_TURN = 3, 8
OPERATORS = "mm,addmm,bmm,softmax,sum,mean,add,mul,div,gelu,silu,relu,exp,log,tanh,sqrt,tril,where,clamp,lerp"
GATED = {
    "a model": ("workload=tiny", "workload.step=train", "benchmark.profile=false"),
    "a suite": ("workload=operators", f"workload.ops=[{OPERATORS}]", "benchmark.metrics=[latency,peak_memory]"),
}


def stack(device, dtype, layers):
    """Equal layers, so that one more on ten is 10% more work."""
    import torch

    rows, width = (256, 512) if device.type == "cpu" else (4096, 2048)
    linears = (torch.nn.Linear(width, width, device=device, dtype=dtype) for _ in range(layers))
    model = torch.nn.Sequential(*(part for linear in linears for part in (linear, torch.nn.GELU())))
    return model, (torch.randn(rows, width, device=device, dtype=dtype),)


def command(*arguments):
    return [sys.executable, "-m", "runner", *map(str, arguments)]


def run(*arguments):
    subprocess.run(command(*arguments), check=True, stdout=subprocess.DEVNULL)


def repeated_runs(device, folder, runs):
    """The arguments of a sweep that makes `runs` plain and as many planted runs, each of five processes."""
    return [
        *("-m", f"hydra.sweep.dir={folder}", f"device={device}", f"dtype={'fp32' if device == 'cpu' else 'bf16'}"),
        *("pipeline=[workload,benchmark]", "workload=callable", f"workload.target={__name__}:stack", "repeats=5"),
        *("benchmark.warmup=20", "benchmark.iters=50", "benchmark.profile=false", "benchmark.metrics=[latency]"),
        *(f"seed=range({runs})", f"workload.arguments.layers={LAYERS},{PLANTED_LAYERS}"),
    ]


def verdict_rates(folders):
    from scipy.stats import ttest_ind

    alike, unlike = [], []
    for folder in folders:
        with open_stored(folder) as stored:
            runs = [each for each in stored.runs if each.result["status"] == "ok"]
        plain, planted = (
            [each for each in runs if each.swept["workload.arguments.layers"] == str(layers)]
            for layers in (LAYERS, PLANTED_LAYERS)
        )
        alike += [*combinations(plain, 2), *combinations(planted, 2)]
        unlike += product(plain, planted)

    def verdict(a, b):
        return compare([Side("A", [a]), Side("B", [b])], Rule()).pairs[0].time.verdict

    def pooled_alarm(*pair):
        return ttest_ind(*(each.result["cases"][0]["seconds"]["samples"] for each in pair)).pvalue < 0.05

    yield Comparison(
        f"false alarms in {len(alike)} pairs",
        100 * fmean(verdict(*pair) in ("faster", "slower") for pair in alike),
        unit="%",
        target=5,
    )
    yield Comparison("the same, by a t-test on pooled samples", 100 * fmean(pooled_alarm(*p) for p in alike), unit="%")
    yield Comparison(
        f"a planted 10% missed in {len(unlike)} pairs",
        100 * fmean(verdict(*pair) != "slower" for pair in unlike),
        unit="%",
        target=10,
    )


def gate_rates(device, scratch, runs=RUNS_A_SIDE):
    """Every ordered pair of identical runs goes through the gate."""
    for (name, workload), repeats in product(GATED.items(), (1, 5)):
        folder = scratch / f"{name} {repeats}"
        run(
            *("-m", f"hydra.sweep.dir={folder}", f"device={device}", f"dtype={'fp32' if device == 'cpu' else 'bf16'}"),
            *("pipeline=[workload,benchmark]", *workload, f"repeats={repeats}", f"seed=range({runs})"),
        )
        with open_stored(folder) as stored:
            comparisons = [compare([Side("A", [a]), Side("B", [b])], Rule()) for a, b in permutations(stored.runs, 2)]
        title = f"{name} ({len(comparisons[0].pairs)} cases), repeats={repeats}"
        failed = fmean(bool(gate_failures(each)) for each in comparisons)
        yield Comparison(f"the gate fails identical runs of {title}", 100 * failed, unit="%", target=5)
        peaks = [pair.memory for each in comparisons for pair in each.pairs if pair.memory]
        yield Comparison("  the most that a peak rose", max(peak.b - peak.a for peak in peaks) / 2**20, unit="MiB")


def copied_into_sweep(real_run, folder, points):
    """A sweep whose every point holds a real run's whole result."""
    result = json.loads((real_run / "result.json").read_text())
    axes = {"seed": list(range(points // 10)), "workload.batch": list(range(1, 11))}
    for index, (seed, batch) in enumerate(product(*axes.values())):
        result["overrides"] = [f"seed={seed}", f"workload.batch={batch}"]
        (folder / str(index)).mkdir(parents=True)
        (folder / str(index) / "result.json").write_text(json.dumps(result, indent=1))
    (folder / "sweep.json").write_text(json.dumps({"format": 1, "axes": axes}))
    return folder


def quickest(*arguments, tries=3):
    return min(seconds_of(lambda: run(*arguments)) for _ in range(tries))


def speeds(a, b, scratch):
    yield Comparison("compare two runs", quickest("compare", a, b), target=1)
    yield Comparison("report of a run", quickest("report", a))
    yield Comparison("archive a run", quickest("archive", a, tries=1))
    for points, tries, target in ((100, 3, None), (1000, 3, 5), (10_000, 1, None)):
        sweeps = [copied_into_sweep(each, scratch / f"{side}_{points}", points) for side, each in enumerate((a, b))]
        yield Comparison(
            f"compare two {points:,}-point sweeps", quickest("compare", *sweeps, tries=tries), target=target
        )
        yield Comparison("  report of one", quickest("report", sweeps[0], tries=tries))
        yield Comparison("  archive one", min(quickest("archive", sweep, tries=1) for sweep in sweeps))
        archives = [f"{sweep}.zip" for sweep in sweeps]
        yield Comparison("  compare their archives", quickest("compare", *archives, tries=tries), target=target)
        for sweep in sweeps:
            shutil.rmtree(sweep)


def measure(device):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for side, seq in (("a", 64), ("b", 128)):
            run(f"hydra.run.dir={scratch / side}", f"device={device}", "workload.step=train", f"workload.seq={seq}")
        yield from speeds(scratch / "a", scratch / "b", scratch)
        for folder in (sweeps := [scratch / f"repeated_{number}" for number in range(SWEEPS)]):
            run(*repeated_runs(device, folder, RUNS_IN_TURN // 2))
        yield from verdict_rates(sweeps)
        yield from gate_rates(device, scratch)
