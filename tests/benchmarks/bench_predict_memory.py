"""Predicted peaks of layouts and training options against measured ones, on a chip with no more room than `fits` asks.

Each layout runs as one rank alone, and in eager code.
"""

import gc
import tempfile
from statistics import mean

import torch

from runner import api
from runner.predict.footprint import COLLECTIVES_BYTES, RUNTIME_BYTES
from tests.benchmarks.harness import Comparison
from tests.benchmarks.predicted_steps import decoder

QWEN = decoder("qwen2", 2, 2048, 3584, 18944, 5, 28, 4, 76032)
MISTRAL = decoder("mistral", 3, 1024, 2048, 7168, 8, 16, 8, 32768)
EXPERTS = decoder("qwen3_moe", 2, 2048, 2048, 6144, 4, 32, 4, 32000, head_dim=128)
MEASURED = ("pipeline=[workload,benchmark]", "benchmark.metrics=[peak_memory]", "benchmark.profile=false")


def ranks(count, **sizes):
    sizes = {"ranks": count, "one_rank": "true", "strategy": "fsdp2"} | sizes
    return [f"distributed.{name}={size}" for name, size in sizes.items()]


CASES = {
    "FSDP2, checkpointing": [*QWEN, *ranks(32), "dtype=mixed_bf16", "workload.checkpointing=true"],
    "tensor=4": [*QWEN, *ranks(16, tensor=4), "dtype=mixed_bf16"],
    "context=2, replicas=2": [*QWEN, *ranks(32, context=2, replicas=2), "workload.accumulation=2"],
    "expert=8": [*EXPERTS, *ranks(16, expert=8)],
    "DDP, autocast": [*MISTRAL, *ranks(8, strategy="ddp"), "dtype=amp_bf16"],
    "fp16, selective checkpointing": [*MISTRAL, "dtype=fp16", "workload.checkpointing=selective"],
    "LoRA": [*QWEN, "workload.lora=true"],
}


def case_of(*settings):
    with tempfile.TemporaryDirectory() as folder:
        return api.run(settings, folder)["cases"][0]


def measure(device):
    if device == "cpu":
        return
    chip, errors, failed = torch.get_device_module(device), [], 0
    for name, settings in CASES.items():
        prediction = case_of(*settings, f"device={device}", "pipeline=[workload,predict]")["prediction"]
        # The allocator's limit leaves out what the runtime and the collectives take.
        room = prediction["needed_memory"] - RUNTIME_BYTES[device] - COLLECTIVES_BYTES * (prediction["chips"] > 1)
        gc.collect()
        chip.empty_cache()
        chip.set_per_process_memory_fraction(room / chip.get_device_properties(0).total_memory)
        case = case_of(*settings, f"device={device}", *MEASURED, "benchmark.warmup=1", "benchmark.iters=2")
        chip.set_per_process_memory_fraction(1.0)
        if peak := case["peak_memory"]:
            errors.append(100 * (prediction["peak_memory"] / peak - 1))
            print(
                f"  {name:<30} {peak / 2**30:6.2f} GiB {errors[-1]:+6.2f}%, in {room / peak:.2f} times that", flush=True
            )
        else:
            failed += 1
            print(f"  {name:<30} {case['reason']}", flush=True)
    yield Comparison("mean error of the peak", mean(map(abs, errors)), unit="%", target=1)
    yield Comparison("steps that were said to fit, and did not run", failed, unit="", target=0)
