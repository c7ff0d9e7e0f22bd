"""`runner.api.optimize` against the best peer, on training steps of many model families.

FAMILIES=bert,t5 picks some. Each way of running a model gets a process of its own, since Liger patches transformers.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn import functional

import runner.api
from runner.devices.detect import find_kind
from runner.flops.counter import count, counting
from tests.benchmarks.bench_kernels import sustained_seconds
from tests.benchmarks.families import FAMILIES, blocks_of, build
from tests.benchmarks.harness import Comparison

OURS, COMPILED, LIGER, BOTH, FLEX = "ours", "compiled", "Liger", "compiled, Liger's loss", "compiled, flex attention"
LIGER_KNOWS = ("llama", "lora", "qwen3", "gemma3", "mixtral")
CALLS_CROSS_ENTROPY = ("bert", "t5", "whisper")
HAS_WINDOWS = ("gemma3_1b", "modernbert")
# AdamW reads a weight, its gradient and two moments, and writes all but the gradient.
OPTIMIZER_BYTES = 7 * 2
WARM_UP_STEPS = 6


def peers_of(name):
    return [
        COMPILED,
        *([LIGER, BOTH] if name.startswith(LIGER_KNOWS) else []),
        *([FLEX] if name in HAS_WINDOWS else []),
    ]


def compile_by_hand(model, dynamic=False):
    """Each block and the small modules around them."""
    blocks = blocks_of(model)
    inside = {module for block in blocks for module in block.modules()}
    around = [each for each in model.modules() if type(each).__name__.endswith(("Norm", "Transform", "Embeddings"))]
    for module in (*blocks, *(each for each in around if each not in inside)):
        module.compile(dynamic=dynamic)


def compile_head_with_loss(model, dynamic=False):
    """As one graph, in which Inductor also pads a vocabulary that is not aligned. The head only notes its input."""
    if not (head := hasattr(model, "get_output_embeddings") and model.get_output_embeddings()):
        return
    is_inline, noted = model.config.model_type in CALLS_CROSS_ENTROPY, []
    loss = functional.cross_entropy if is_inline else model.loss_function

    @torch.compile(dynamic=dynamic)
    def both(hidden, *args, **kwargs):
        logits = functional.linear(hidden, head.weight, head.bias)
        return loss(logits.flatten(0, 1) if is_inline else logits, *args, **kwargs)

    def note(hidden):
        noted.append(hidden)
        return hidden.new_zeros(()).expand(*hidden.shape[:-1], head.out_features)

    def from_hidden(logits, *args, **kwargs):
        return both(noted.pop(), *args, **kwargs)

    head.forward = note
    if is_inline:
        torch.nn.CrossEntropyLoss.forward = staticmethod(from_hidden)
    else:
        model.loss_function = from_hidden


def prepare(model, way):
    if way == OURS:
        runner.api.optimize(model)
        return
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if way in (LIGER, BOTH):
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        only_loss = dict.fromkeys(("rope", "rms_norm", "swiglu", "geglu"), False)
        _apply_liger_kernel_to_instance(model, **(only_loss if way == BOTH else {}))
    if way == FLEX:
        model.set_attn_implementation("flex_attention")
    if way != LIGER:
        compile_by_hand(model)
    if way in (COMPILED, FLEX):
        compile_head_with_loss(model)


def training_step(name, way, kind, layers=None):
    model, inputs = build(name, kind, layers)
    prepare(model, way)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True)

    def step():
        loss = model(**inputs)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def observe(name, way, kind, timer=sustained_seconds):
    step, device = training_step(name, way, kind), find_kind(kind)()
    loss = float(step())
    for _ in range(WARM_UP_STEPS):
        last = step()
    # Reserved memory, since the count of what is allocated leaves out the pools of CUDA graphs.
    torch.cuda.empty_cache()
    device.reset_peak_memory()
    seconds = timer(step, device)
    return {"seconds": seconds, "peak": torch.cuda.max_memory_reserved(), "losses": (loss, float(last))}


def work_of(name):
    """Model FLOPs, and the optimizer's bytes."""
    with counting():
        model, inputs = build(name, "meta")
        flops = count(lambda: model(**inputs)["loss"].backward()).model
    return flops, OPTIMIZER_BYTES * sum(each.numel() for each in model.parameters() if each.requires_grad)


def ceilings(kind, timer=sustained_seconds):
    """The sustained FLOP/s of a large matmul, and the bytes a second of a large copy."""
    device, repeats = find_kind(kind)(), 20
    left, right = torch.randn(2, 8192, 8192, device=kind, dtype=torch.bfloat16)
    source, copy = torch.empty(2, 2**29, device=kind, dtype=torch.uint8)
    matmuls = timer(lambda: [left @ right.T is None for _ in range(repeats)], device)
    copies = timer(lambda: [copy.copy_(source) for _ in range(repeats)], device)
    return repeats * 2 * 8192**3 / matmuls, repeats * 2 * len(source) / copies


def compare(name, found, floor):
    """`found` is what `observe` gave for each way."""
    ours, best = found[OURS], min((way for way in found if way != OURS), key=lambda way: found[way]["seconds"])
    peer = found[best]
    yield Comparison(f"{name}: step", ours["seconds"] * 1e3, peer["seconds"] * 1e3, best, "ms")
    above = [(each["seconds"] - floor) * 1e3 for each in (ours, peer)]
    yield Comparison(f"{name}: above the floor of {floor * 1e3:.1f} ms", *above, best, "ms", target=2)
    yield Comparison(f"{name}: peak memory", ours["peak"] / 2**30, peer["peak"] / 2**30, best, "GiB", target=1)


def _apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(kind):
    if kind != "cuda":
        return
    rate, bandwidth = _apart(ceilings, kind)
    for name in os.environ.get("FAMILIES", ",".join(FAMILIES)).split(","):
        flops, moved = work_of(name)
        found = {way: _apart(observe, name, way, kind) for way in (OURS, *peers_of(name))}
        yield from compare(name, found, flops / rate + moved / bandwidth)
