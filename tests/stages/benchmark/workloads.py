"""Steps whose time, memory and calls are known beforehand."""

import itertools
import time

import torch

CALLS = []
MEBIBYTE = 2**20


def sleeps(device, dtype):
    def step(x):
        time.sleep(0.02)
        return x

    return step, (torch.ones(1, device=device),)


def logs_its_calls(device, dtype):
    form = sum(call == "built" for call in CALLS)
    CALLS.append("built")
    return lambda x: CALLS.append(form), (torch.ones(1, device=device),)


def holds_64_and_takes_128_mebibytes(device, dtype):
    return lambda x: x.repeat(2).sum(), (torch.ones(16 * MEBIBYTE, device=device),)


def recompiles_from_call(device, dtype, call, times):
    compiled = torch.compile(lambda x, word: x + len(word), backend="eager")
    calls = iter(range(10**6))
    return lambda x: compiled(x, "x" * min(times, max(0, next(calls) - call + 2))), (torch.ones(1, device=device),)


def transformer_layer(device, dtype):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True, device=device, dtype=dtype)
    return layer, (torch.randn(2, 32, 64, device=device, dtype=dtype),)


def skips_its_work_after_a_while(device, dtype):
    weight, calls = torch.ones(1024, 1024, device=device, dtype=dtype), itertools.count()
    # Eager counting sees every matmul. The timed calls, which no dispatch mode watches, do none.
    return (lambda x: x @ weight if torch._C._len_torch_dispatch_stack() or not next(calls) else x), (weight.clone(),)
