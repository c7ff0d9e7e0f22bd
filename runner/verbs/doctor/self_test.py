"""A check of each function of the device. Each gives what it saw, or raises."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from runner.devices.base import Device
from runner.errors import RunError
from runner.profiles.recording import record_kernels
from runner.scratch import scratch_folder

SIZE = 512
MEBIBYTE = 2**20


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise RunError(otherwise)


def _matrix(device: Device) -> tuple[torch.Tensor, torch.Tensor]:
    """On the host and on the device. Small whole numbers, so that matmuls are exact in any precision mode."""
    host = torch.randint(-2, 3, (SIZE, SIZE), generator=torch.Generator().manual_seed(0)).float()
    return host, host.to(device.torch_device, copy=True)


def _require_equal(found: torch.Tensor, expected: torch.Tensor) -> None:
    error = (found.cpu() - expected).abs().max().item()
    _require(error <= 1e-3, f"The result differs from the host's by up to {error:g}.")


def copies(device: Device) -> str:
    host, there = _matrix(device)
    _require_equal(there, host)
    return "a matrix came back unchanged"


def arithmetic(device: Device) -> str:
    host, there = _matrix(device)
    _require_equal(there @ there, (host.double() @ host.double()).float())
    return "a matmul is right"


def events(device: Device) -> str:
    _, there = _matrix(device)
    start, end = (torch.Event(device.kind, enable_timing=True) for _ in range(2))
    began = time.perf_counter()
    start.record()
    for _ in range(100):
        there @ there
    end.record()
    device.synchronize()
    wall = time.perf_counter() - began
    _require(end.query(), "Work was still running after the device was synchronised.")
    seconds = start.elapsed_time(end) / 1e3
    _require(0 < seconds <= wall * 1.05, f"Events give {seconds:g} s for work that took {wall:g} s.")
    return f"{seconds * 1e3:.2f} ms by events, {wall * 1e3:.2f} ms by the host's clock"


def memory(device: Device) -> str:
    device.empty_cache()
    device.reset_peak_memory()
    before = device.peak_memory()
    torch.ones(64 * MEBIBYTE, dtype=torch.uint8, device=device.torch_device)
    after, free = device.peak_memory(), f"{device.free_memory() / 2**30:.1f} GiB free"
    if before is None or after is None:
        return f"{free}; this system reports no peak"
    _require(after - before >= 60 * MEBIBYTE, f"A tensor of 64 MiB raised the peak by {after - before} bytes.")
    return f"{free}; the peak follows an allocation"


def graphs(device: Device) -> str:
    host, there = _matrix(device)
    result = torch.empty_like(there)
    work = partial(torch.add, there, there, out=result)
    work()
    replay = device.capture_graph(work)
    there.copy_(host + 1)
    replay()
    device.synchronize()
    _require_equal(result, 2 * (host + 1))
    return "a replay works on new inputs"


def profiler(device: Device) -> str:
    _, there = _matrix(device)
    message, calls = f"{2 * SIZE**3}-mm", 3

    def work() -> None:
        for _ in range(calls):
            with device.profiler_range(message):
                torch.mm(there, there)
        device.synchronize()

    work()
    with scratch_folder() as folder:
        trace = Path(folder, "trace.json")
        kernels = record_kernels(device, work, trace)
        _require(trace.exists(), "The profiler wrote no trace.")
    matmuls = [kernel for kernel in kernels if kernel.operator == "aten::mm"]
    seen = len({kernel.call for kernel in matmuls})
    _require(seen == calls, f"The profiler shows {seen} of {calls} matmuls, among {len(kernels)} kernels.")
    return f"{calls} matmuls in ranges, {sum(kernel.seconds for kernel in matmuls) / calls * 1e6:.1f} us each"


def _attention_step(device: str) -> Callable[[], None]:
    inputs = torch.ones(1, 2, 128, 64, device=device, dtype=torch.float16, requires_grad=True)
    weight = torch.ones(64, 64, device=device, dtype=torch.float16, requires_grad=True)

    def step() -> None:
        projected = functional.linear(inputs, weight)
        functional.scaled_dot_product_attention(projected, projected, projected, is_causal=True).sum().backward()

    return step


def fallbacks(device: Device) -> str:
    step = _attention_step(device.torch_device)
    with device.watch_fallbacks() as operators:
        step()
    _require(not operators, f"These ran on the CPU: {', '.join(operators)}.")
    return "a linear layer and attention stay on the device"


def flops(device: Device) -> str:
    from runner.stages.flops import count

    # Two heads of 128 tokens and width 64; the backward pass is twice the forward.
    expected = 3 * 2 * (2 * 128 * 64 * 64 + 4 * 64 * 128 * 129 // 2)
    found = count(_attention_step(device.torch_device)).model
    _require(found == expected, f"A step counts {found:,} FLOPs, not {expected:,}.")
    return f"a step counts {found:,}, as derived"


def collectives(device: Device) -> str:
    distributed = torch.distributed
    host, there = _matrix(device)
    with scratch_folder() as folder:
        distributed.init_process_group(device.distributed_backend, f"file://{folder}/store", rank=0, world_size=1)
        try:
            distributed.all_reduce(there)
            _require_equal(there, host)
        finally:
            distributed.destroy_process_group()
    return f"{device.distributed_backend} all_reduce, one rank"


def compiling(device: Device) -> str:
    def function(values: torch.Tensor) -> torch.Tensor:
        return values.relu() * 2 + 1

    device.load_compiler()
    host, there = _matrix(device)
    _require_equal(torch.compile(function, fullgraph=True)(there), function(host))
    return "Inductor's kernel is right"


ON_ANY_DEVICE = (copies, arithmetic, memory, profiler, flops, collectives)
ON_ACCELERATORS = (events, graphs, fallbacks)


def checks_for(device: Device) -> list[Callable[[Device], str]]:
    return [*ON_ANY_DEVICE, *(ON_ACCELERATORS if device.is_accelerator else ()), compiling]
