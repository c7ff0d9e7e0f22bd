"""Prefill through the command, on a decoder and on the model as torch.compile compiles it.

On a CPU the model is its stand-in, and no target applies.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.harness import Comparison

LEAST_MFU = 0.62
PREFILL = ("workload=llama_8b", "workload.step=prefill", "workload.on_cpu=stand_in", "benchmark.profile=false")


def case_of(*overrides):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", f"hydra.run.dir={folder}/run", *PREFILL, *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "run/result.json").read_text())["cases"][0]


def milliseconds(case):
    return 1e3 * case["seconds"]["median"]


def measure(device, *overrides):
    overrides, target = (f"device={device}", *overrides), None if device == "cpu" else 1
    ours = case_of(*overrides)
    what = f"llama_8b, prefill of {ours['work']['seq']:,} tokens"
    if ours["mfu"]:
        at_target = milliseconds(ours) * ours["mfu"] / LEAST_MFU
        yield Comparison(f"{what} (MFU {ours['mfu']:.3f})", milliseconds(ours), unit="ms", target=at_target)
    compiled = case_of(*overrides, "compile.decoder=false")
    yield Comparison(what, milliseconds(ours), milliseconds(compiled), "torch.compile", "ms", target)
    int8 = case_of(*overrides, "dtype=w8a8")
    yield Comparison(f"{what}, w8a8", milliseconds(int8), milliseconds(ours), "bf16", "ms", target)
