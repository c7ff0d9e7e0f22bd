"""The first training step with `api.optimize`, against per-layer compile, each in a new process with its own caches.

FAMILIES=bert,t5 picks families, and STATES=cold leaves out the warm start. All processes import at once. Then the two
sides of each family take their step at the same time. On a CPU the model is tiny, and no target applies.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil
import torch

from tests.benchmarks import families
from tests.benchmarks.harness import Comparison

SIDES = OURS, PEER = "ours", "compiled"
CACHES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def take_first_step(side, name, device):
    """It prints the seconds up to its gate, and those after it. Only ours is charged for importing this package."""
    if device == "cpu":
        model, inputs = families.text("gpt2", (2, 32), 2, hidden_size=64, num_attention_heads=2)
    else:
        model, inputs = families.build(name, device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True)
    wait = torch.get_device_module(device).synchronize
    wait()
    built = time.time() - psutil.Process().create_time()
    if side == PEER:
        from tests.benchmarks.bench_families import prepare
    print(built, flush=True)
    input()
    start = time.perf_counter()
    if side == PEER:
        prepare(model, PEER)
    else:
        from runner import api

        api.optimize(model, quiet=True)
    model(**inputs)["loss"].backward()
    optimizer.step()
    wait()
    print(time.perf_counter() - start, flush=True)
    if side == OURS:
        done = api.optimization_of(model)
        failed = [each for each in done.passed_over if each.by == "compile" or "first use" in each.reason]
        assert done.applied and not failed, done


def start_side(folder, name, device, side):
    return subprocess.Popen(
        [sys.executable, "-m", __name__, side, name, device],
        env=os.environ | {cache: f"{folder}/{name}_{side}_{cache}" for cache in CACHES},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def seconds_from(sides):
    return [float(side.stdout.readline()) for side in sides]


def measure(device):
    names = ["gpt2"] if device == "cpu" else os.environ.get("FAMILIES", "llama_1b,gpt2,bert").split(",")
    with tempfile.TemporaryDirectory() as folder:
        for state in os.environ.get("STATES", "cold,warm").split(","):
            pairs = {name: [*map(partial(start_side, folder, name, device), SIDES)] for name in names}
            built = {name: seconds_from(sides) for name, sides in pairs.items()}
            target = 2 if state == "cold" and device != "cpu" else None
            for name, sides in pairs.items():
                for side in sides:
                    print(file=side.stdin, flush=True)
                steps = seconds_from(sides)
                whole = [before + step for before, step in zip(built[name], steps, strict=True)]
                what = f"{name}, first step, {state}"
                yield Comparison(f"{what}, after imports and the build", *steps, PEER, target=target)
                yield Comparison(f"{what}, from the process's start", *whole, PEER, target=target)
            assert not any(side.wait() for sides in pairs.values() for side in sides)


if __name__ == "__main__":
    take_first_step(*sys.argv[1:])
