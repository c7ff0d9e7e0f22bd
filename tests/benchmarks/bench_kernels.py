"""The fused kernels against the peers on whole steps, and kernel by kernel against what Inductor generates.

Each way of running a model gets a process of its own, since Liger patches transformers for good.
"""

import multiprocessing
import re
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

from runner.config.composer import Composer
from runner.config.plan import make_plan
from runner.devices.detect import find_kind
from runner.pipeline import Run, UndoLog
from runner.profiles.recording import record_kernels
from runner.tensors import tensors_in
from tests.benchmarks.compile_trial import compile_by_hand
from tests.benchmarks.harness import Comparison

LLAMA_1B = ["workload=llama_1b"]
# No size in the kernels was chosen on these.
UNTUNED = {
    "llama_8b, 4 layers, 2 x 3000": [
        "workload=llama_8b",
        "workload.config.num_hidden_layers=4",
        "workload.batch=2",
        "workload.seq=3000",
    ],
    "qwen_1_5b, 5 x 1800": ["workload=qwen_1_5b", "workload.batch=5", "workload.seq=1800"],
}
SMALL_LLAMA = [
    *LLAMA_1B,
    "workload.config={num_hidden_layers:4,hidden_size:1024,intermediate_size:4096,num_attention_heads:16,vocab_size:4096}",
    "workload.batch=16",
    "workload.seq=512",
]
TRAINING_STEPS = 300
OURS = ["custom_ops=fused", "pipeline=[workload,custom_ops,compile]", "compile.check=false", "compile.embeddings=false"]
SETTINGS_OF_WAY = {"ours": OURS, "ours, fp8": [*OURS, "dtype=fp8"]}
PEERS = ("compiled by hand", "Liger")
# A card at its power limit takes about a second to settle on its clocks.
SETTLING_SECONDS, TIMED_SECONDS, PROFILED_STEPS = 1.2, 2.0, 4
MATRIX_KERNEL = re.compile(r"^(?!triton_).*(nvjet|gemm|cutlass|cublas|cudnn|flash|fmha|matmul)", re.IGNORECASE)


@contextmanager
def opened(way, overrides, kind):
    composer = Composer(None)
    settings = SETTINGS_OF_WAY.get(way, ["pipeline=[workload]"])
    config = composer.compose(["workload.step=backward", "dtype=bf16", *overrides, *settings])
    plan, device = make_plan(composer.settings_of(config), composer.presets), find_kind(kind)()
    with UndoLog() as undo, tempfile.TemporaryDirectory() as folder:
        for name, value in plan.environment().items():
            undo.set_environment(name, value)
        device.activate()
        run = Run(plan.settings, device, Path(folder), undo)
        for stage in plan.stages.values():
            stage.warm_up()
            stage.run(run, Path(folder))
        with run.cases[0].open(device.torch_device, "candidate") as instance:
            _make_peer(way, instance)
            yield instance, device


def _make_peer(way, instance):
    model = instance.module
    if way == "plain torch.compile":
        instance.call = torch.compile(model)
    elif way == "compiled by hand":
        compile_by_hand(instance)
    elif way == "Liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)


def sustained_seconds(step, device, settling=SETTLING_SECONDS, timed=TIMED_SECONDS):
    def samples_for(seconds):
        samples = []
        while sum(samples) < seconds:
            started = time.perf_counter()
            step()
            device.synchronize()
            samples.append(time.perf_counter() - started)
        return samples

    samples_for(settling)
    return statistics.median(samples_for(timed))


def observe(instance, device):
    loss = float(instance.step())
    device.reset_peak_memory()
    seconds = sustained_seconds(instance.step, device)
    peak = device.peak_memory()
    # Clocks recover while the profiler starts, so only the second half counts.
    records = record_kernels(device, lambda: [instance.step() for _ in range(2 * PROFILED_STEPS)])
    kernels = Counter()
    for record in records[len(records) // 2 :]:
        kernels[record.name] += record.seconds / PROFILED_STEPS
    floor = sum(seconds for name, seconds in kernels.items() if MATRIX_KERNEL.search(name))
    return {"seconds": seconds, "peak": peak, "floor": floor, "loss": loss, "kernels": kernels}


def step_seconds(instance, device):
    instance.step()
    return sustained_seconds(instance.step, device)


def bare_floor(instance, device):
    """The model's products and attention with nothing between them, forward and backward, on random data."""
    model = instance.module
    (batch, seq), config = instance.kwargs["input_ids"].shape, model.config
    like = partial(torch.randn, device=instance.device, dtype=torch.bfloat16)
    weights = [module.weight.detach() for module in model.modules() if isinstance(module, torch.nn.Linear)]
    rows = {width: like(batch * seq, width) for width in {size for weight in weights for size in weight.shape}}
    counts = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    heads = [like(batch, seq, count, config.head_dim).transpose(1, 2).requires_grad_() for count in counts]

    def step():
        for weight in weights:
            incoming, x = (rows[size] for size in weight.shape)
            x @ weight.T, incoming @ weight, incoming.T @ x
        for _ in model.model.layers:
            attended = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
            torch.autograd.grad(attended, heads, heads[0])

    step()
    return sustained_seconds(step, device)


def loss_curve(instance, device):
    """Training on text that every machine has: the bytes of Python's own library."""
    files = sorted(Path(statistics.__file__).parent.glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)
    batch, seq = instance.kwargs["input_ids"].shape
    rows, order = text[: len(text) // seq * seq].view(-1, seq).to(instance.device), torch.Generator().manual_seed(0)
    optimizer, losses = torch.optim.AdamW(instance.parameters(), fused=True), []
    for step in range(TRAINING_STEPS):
        optimizer.param_groups[0]["lr"] = 5e-4 * min((step + 1) / 50, 2 * (1 - step / TRAINING_STEPS), 1)
        tokens = rows[torch.randint(len(rows), (batch,), generator=order)].long()
        instance.kwargs |= {"input_ids": tokens, "labels": tokens.clone()}
        losses.append(instance.step())
        torch.nn.utils.clip_grad_norm_(instance.parameters(), 1.0)
        optimizer.step()
    return torch.stack(losses).view(-1, TRAINING_STEPS // 10).mean(1).tolist()


def op_steps(device, tokens=16384, width=2048, inner=8192, classes=128256):
    """Each fused op, forward and backward, against Inductor's code for its reference, at the sizes of llama_1b."""
    from runner.optimize.fused import ops
    from runner.optimize.ops.declaration import declaration_of, register
    from runner.optimize.ops.loading import declarations_in

    def random(*shape, spread=1.0):
        return (torch.randn(shape, device=device.torch_device, dtype=torch.bfloat16) * spread).requires_grad_()

    x, gain, angles = random(tokens, width), random(width), random(tokens // 4, 64).detach()
    matrix = partial(random, spread=0.02)
    labels, scale = torch.randint(classes, (tokens,), device=x.device), torch.tensor(1 / tokens, device=x.device)
    mlp = [matrix(inner, width), matrix(inner, width), matrix(width, inner)]
    calls = {
        ops.attention_inputs: (
            x,
            gain,
            1e-5,
            matrix(width + 1024, width),
            None,
            angles.cos(),
            angles.sin(),
            512,
            False,
        ),
        ops.feed_forward: (x, random(tokens, width), gain, 1e-5, *mlp, False),
        ops.linear_cross_entropy: (x, matrix(classes, width), labels, scale, -100, True, True, False),
    }

    def step(function, arguments):
        outputs = [each for each in tensors_in(function(*arguments)) if each.requires_grad]
        leaves = [each for each in tensors_in(arguments) if each.requires_grad]
        torch.autograd.grad(outputs, leaves, [each.detach() for each in outputs])

    with UndoLog() as undo:
        for declared in declarations_in(ops):
            register(declared, undo)
        for op, arguments in calls.items():
            forms = (op, declaration_of(op).reference)
            steps = [partial(step, torch.compile(form, dynamic=False), arguments) for form in forms]
            yield op.__name__, steps


def _time_kernels(kind):
    device = find_kind(kind)()
    found = []
    for name, steps in op_steps(device):
        found.append(Comparison(name, *(queued_seconds(step, device) for step in steps), "Inductor", target=1))
    return found


def queued_seconds(step, device, calls=8):
    step()
    return sustained_seconds(lambda: [step() for _ in range(calls)], device, 0.3, 0.5) / calls


def _measure(how, way, overrides, kind):
    with opened(way, overrides, kind) as (instance, device):
        return how(instance, device)


def _apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def step_comparisons(found, floor):
    ours, plain = found["ours"], found["plain torch.compile"]["seconds"]
    best = min(PEERS, key=lambda way: found[way]["seconds"])
    for way in (*PEERS, "plain torch.compile"):
        yield Comparison("llama_1b step", ours["seconds"], found[way]["seconds"], way)
    for name, seconds in (("in the best peer's profile", found[best]["floor"]), ("run back to back", floor)):
        above = [max(each["seconds"] - seconds, 0.0) for each in (ours, found[best])]
        yield Comparison(f"time above the floor {name} ({seconds:.4f} s)", *above, best, target=2)
    yield Comparison("peak memory", ours["peak"] / 2**30, found["Liger"]["peak"] / 2**30, "Liger", "GiB", target=1)
    yield Comparison("fp8 step", found["ours, fp8"]["seconds"], plain, "plain torch.compile, bf16", target=1.8)


def measure(device):
    if device == "cpu":
        print("The kernels need an accelerator.")
        return
    ways = (*SETTINGS_OF_WAY, *PEERS, "plain torch.compile")
    found = {way: _apart(_measure, observe, way, LLAMA_1B, device) for way in ways}
    yield from step_comparisons(found, _apart(_measure, bare_floor, "eager", LLAMA_1B, device))
    for name, overrides in UNTUNED.items():
        seconds = {way: _apart(_measure, step_seconds, way, overrides, device) for way in ("ours", *PEERS)}
        best = min(PEERS, key=seconds.get)
        yield Comparison(name, seconds["ours"], seconds[best], best, target=1)
    exact, narrow = (_apart(_measure, loss_curve, way, SMALL_LLAMA, device) for way in ("eager", "ours, fp8"))
    print("loss in each tenth of training", *(f"{a:.3f} / {b:.3f}" for a, b in zip(exact, narrow, strict=True)))
    gap = max(abs(b / a - 1) for a, b in zip(exact, narrow, strict=True))
    yield Comparison("largest gap between the fp8 and the eager bf16 loss", 100 * gap, unit="%", target=3)
    yield from _apart(_time_kernels, device)
