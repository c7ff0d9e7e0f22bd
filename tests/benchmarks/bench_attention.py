"""Our attention kernels on Hopper against cuDNN's, on the shapes of the model families."""

import statistics
from functools import partial
from itertools import pairwise

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tests.benchmarks.harness import Comparison

# Batch, heads, heads of keys, length, width, whether causal, dropout.
CASES = {
    "llama_1b": (4, 32, 8, 4096, 64, True, 0.0),
    "lora": (4, 32, 8, 2048, 64, True, 0.0),
    "llama_8b": (2, 32, 8, 4096, 128, True, 0.0),
    "qwen3_1_7b": (4, 16, 8, 2048, 128, True, 0.0),
    "whisper": (16, 12, 12, 1500, 64, False, 0.0),
    "gpt2": (16, 12, 12, 1024, 64, True, 0.1),
    "bert": (64, 12, 12, 512, 64, False, 0.1),
    "vit": (128, 12, 12, 197, 64, False, 0.0),
    "dit": (32, 16, 16, 256, 72, False, 0.0),
}
CALLS = 7
# The host queues the calls meanwhile, so that only the device's time counts.
WAITING_CYCLES = 10_000_000


def microseconds(calls):
    found = []
    for call in calls:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(CALLS + 1)]
        torch.cuda._sleep(WAITING_CYCLES)
        for event in events:
            call()
            event.record()
        torch.cuda.synchronize()
        found.append(1e3 * statistics.median(start.elapsed_time(end) for start, end in pairwise(events)))
    return found


def passes(attend, heads):
    out = attend()
    backward = partial(torch.autograd.grad, out, heads, torch.randn_like(out), retain_graph=True)
    backward()
    return attend, backward


def compare(name, batch, heads, key_heads, length, width, causal, dropout, timer=microseconds):
    from runner.optimize.rewrites.ops.attention import attention

    given = [
        torch.randn(batch, length, each, width, device="cuda", dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
        for each in (heads, key_heads, key_heads)
    ]

    def by_cudnn():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(*given, None, dropout, causal, enable_gqa=heads != key_heads)

    ours = partial(attention.overload, given, None, None, causal, width**-0.5, None, dropout)
    times = timer([*passes(ours, given), *passes(by_cudnn, given)])
    for position, direction in enumerate(("forward", "backward")):
        yield Comparison(f"{name}: {direction}", times[position], times[position + 2], "cuDNN", "µs")
    yield Comparison(f"{name}: both", sum(times[:2]), sum(times[2:]), "cuDNN", "µs", target=1)


def measure(kind, timer=microseconds):
    if kind != "cuda" or torch.cuda.get_device_capability()[0] != 9:
        return
    from runner.optimize.ops.declaration import register
    from runner.optimize.rewrites import catalog, ops
    from runner.undo import UndoLog

    catalog.on_hopper()
    with UndoLog() as undo:
        for declared in ops.DECLARED:
            register(declared, undo)
        for name, case in CASES.items():
            yield from compare(name, *case, timer)
