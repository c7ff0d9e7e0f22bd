"""Sweeps against fresh processes, optimum-benchmark and stock Hydra."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil

from tests.benchmarks.harness import Comparison, seconds_of

DTYPES, SOCS = ("fp32", "bf16", "fp16"), ("910b2", "910b4", "h100_sxm", "h200")
POINTS = list(itertools.product(DTYPES, SOCS))
WARMUP, ITERS = 2, 10
TIMED = ("workload.step=forward", f"benchmark.warmup={WARMUP}", f"benchmark.iters={ITERS}")
TIMED += ("benchmark.metrics=[latency]", "benchmark.profile=false")
UNCOMPILED = (*TIMED, "pipeline=[workload,flops,benchmark]")
NO_FORK = (*TIMED, "pipeline=[workload,flops,benchmark,no_fork]", "+no_fork._target_=tests.benchmarks.no_fork:NoFork")
COLD = (*TIMED, "compile.cache=cold")
# One process with no server: the least that a fresh process can cost.
FRESH = "import sys; from runner import api; assert api.run(sys.argv[2:], sys.argv[1])['status'] == 'ok'"
LONG = ("seed=range(10)", "workload.batch=range(1,11)", "workload.seq=range(8,18)")


def call(*command, python=sys.executable, **options):
    done = subprocess.run([python, *map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def sweep(folder, *settings, **options):
    axes = (f"dtype={','.join(DTYPES)}", f"soc={','.join(SOCS)}")
    return seconds_of(lambda: call("-m", "runner", "-m", *settings, *axes, f"hydra.sweep.dir={folder}", **options))


def fresh_processes(folder, *settings, points=POINTS, **options):
    commands = [
        ("-c", FRESH, folder / f"{dtype}{soc}", *settings, f"dtype={dtype}", f"soc={soc}") for dtype, soc in points
    ]
    return seconds_of(lambda: [call(*command, **options) for command in commands])


def against_fresh(device, scratch):
    ours = sweep(scratch / "sweep", f"device={device}", *UNCOMPILED)
    fresh = fresh_processes(scratch / "fresh", f"device={device}", *UNCOMPILED)
    yield Comparison("12-point sweep, uncompiled", ours, fresh, "fresh processes", target=3)
    paths = sorted(scratch.glob("sweep/*/result.json"))
    stages = [stage for path in paths[1:] for stage in json.loads(path.read_text())["stages"]]
    own_work = sum(stage["seconds"] for stage in stages if stage["name"] != "flops")
    overhead = (paths[-1].stat().st_mtime - paths[0].stat().st_mtime - own_work) / (len(paths) - 1)
    yield Comparison("a warm point's overhead", overhead, target=1 if device == "cpu" else None)
    return ours


def against_fresh_with_cold_compiles(device, scratch):
    ours = sweep(scratch / "cold_sweep", f"device={device}", *COLD)
    fresh = fresh_processes(scratch / "cold_fresh", f"device={device}", *COLD)
    yield Comparison("12-point sweep, cold compiles", ours, fresh, "fresh processes", target=2)


def link_torch(folder):
    """With its CUDA libraries and nothing else: optimum-benchmark imports diffusers, peft and torchao if it can."""
    folder.mkdir()
    for package in metadata.distributions():
        if re.fullmatch("torch|triton|(nvidia|cuda)[-_].*", package.name):
            for top in {file.parts[0] for file in package.files} - {"..", *(link.name for link in folder.iterdir())}:
                (folder / top).symlink_to(package.locate_file(top))


def optimum_python(scratch):
    """It needs transformers 4, so it gets an environment of its own that borrows this one's torch."""
    folder = Path.home() / ".cache/mfu-runner-tests/optimum"
    python = folder / "bin/python"
    if not folder.exists():
        call("-m", "venv", folder)
    link_torch(scratch / "borrowed")
    (next(folder.glob("lib/*/site-packages")) / "base.pth").write_text(str(scratch / "borrowed"))
    call("-m", "pip", "install", "optimum-benchmark==0.6.0", "transformers==4.57.*", python=python)
    return python


def against_optimum(device, scratch, ours):
    config = json.loads(next(scratch.glob("sweep/*/*_workload/measured_config.json")).read_text())
    # With the second, asking whether there is a GPU leaves it usable in a forked child. Our servers set it too.
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    script = Path(__file__).with_name("optimum_points.py")
    optimum = partial(call, script, python=optimum_python(scratch), cwd=scratch, env=variables)
    optimum("save", json.dumps(config))
    points = (device, WARMUP, ITERS, *(dtype for dtype, _ in POINTS))
    forking, spawning = (seconds_of(partial(optimum, method, *points)) for method in ("fork", "spawn"))
    yield Comparison("12-point sweep, uncompiled", ours, forking, "optimum-benchmark with fork", target=1)
    unforked = sweep(scratch / "no_fork", f"device={device}", *NO_FORK)
    what = "12-point sweep, uncompiled, with no fork as on Ascend"
    yield Comparison(what, unforked, spawning, "optimum-benchmark with spawn", target=1)


def until(path, process):
    started = time.perf_counter()
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.02)
    return time.perf_counter() - started


def long_sweep(device, scratch):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": scratch}
    (scratch / "stock.py").write_text(
        "import hydra, pathlib\nfrom runner.config.composer import Composer\nComposer()\n"
        "hydra.core.global_hydra.GlobalHydra.instance().clear()\n"
        "hydra.main('pkg://runner.conf', 'config', '1.3')(lambda _: pathlib.Path('started').touch())()\n"
    )
    stock = subprocess.Popen([sys.executable, "stock.py", "-m", *LONG], **quiet)
    stock_seconds = until(scratch / "started", stock)
    stock.kill()
    settings = (f"device={device}", "pipeline=[workload]", "hydra.sweep.dir=long")
    ours = subprocess.Popen([sys.executable, "-m", "runner", "-m", *LONG, *settings], **quiet)
    first = until(scratch / "long/000_0_1_8/1_workload", ours)
    yield Comparison("1,000 points: the first starts", first, stock_seconds, "stock Hydra", target=stock_seconds / 15)
    memory = []
    for folder in ("100_1_1_8", "990_9_10_8"):
        until(scratch / "long" / folder, ours)
        memory.append(psutil.Process(ours.pid).memory_info().rss / 2**20)
    ours.wait()
    yield Comparison(
        f"1,000 points: growth of the parent's {memory[0]:.0f} MiB", memory[1] - memory[0], unit="MiB", target=10
    )


def measure(device):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ours = yield from against_fresh(device, scratch)
        yield from against_optimum(device, scratch, ours)
        yield from against_fresh_with_cold_compiles(device, scratch)
        yield from long_sweep(device, scratch)
