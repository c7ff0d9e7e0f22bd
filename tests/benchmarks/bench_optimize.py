"""`api.optimize` in a user's loop: its gain through Trainer, its loss curves, AdamW, head and loss.

On a CPU the models are tiny, nothing is fused, and no target applies.
"""

import copy
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import torch
import transformers
from torch.nn.functional import cross_entropy, linear

from runner import api
from tests.benchmarks import bench_families
from tests.benchmarks.compile_trial import HAND
from tests.benchmarks.harness import Comparison

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"vocab_size": 128256, "tie_word_embeddings": True, "num_hidden_layers": 16}
SMALL = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 4}
TINY = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 512}
NO_DROPOUT = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
MODELS = {"gpt2": ({}, (16, 1024)), "llama": (LLAMA_1B, (4, 2048))}
CURVES = {"gpt2": SMALL | NO_DROPOUT, "llama": SMALL | {"intermediate_size": 1536, "vocab_size": 32000}}
# Tokens, width, classes, whether there is a bias, and the soft cap.
HEADS = {
    "GPT-2": (16384, 768, 50257, False, None),
    "BERT": (32768, 768, 30522, True, None),
    "Gemma 2": (4096, 2304, 256000, False, 30.0),
}
CURVE_STEPS, WINDOW, TIMED_STEPS, SETTLING_STEPS = 300, 20, 20, 2
CHANGING_STEPS = 20
NOISE_RUNS = 2
FIRST_CALLS = 4
"""They compile, and capture the graphs."""

alone = nullcontext
"""Surrounds each timing, for whoever shares the device."""


def build(kind, settings, device, dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(TINY if device == "cpu" else settings))
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def wait(device):
    torch.get_device_module(device).synchronize()


def milliseconds(step, device):
    """Of steps in a row, as a loop runs them."""
    for _ in range(FIRST_CALLS):
        step()
    wait(device)
    with alone():
        for _ in range(SETTLING_STEPS):
            step()
        wait(device)
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            step()
        wait(device)
        return 1e3 * (time.perf_counter() - start) / TIMED_STEPS


def in_a_loop(model, ids, device):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    ids = ids.to(device)

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return milliseconds(step, device)


def through_trainer(model, ids, device):
    """With Trainer's defaults, which clip the gradients and read the loss at each step."""
    ends, steps, window = [], FIRST_CALLS + SETTLING_STEPS + TIMED_STEPS, alone()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            if state.global_step == FIRST_CALLS:
                window.__enter__()
            if state.global_step in (steps - TIMED_STEPS, steps):
                wait(device)
                ends.append(time.perf_counter())
            if state.global_step == steps:
                window.__exit__(None, None, None)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=len(ids), max_steps=steps, learning_rate=1e-5, save_strategy="no",
            report_to=[], disable_tqdm=True, logging_strategy="no", use_cpu=device == "cpu",
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": row} for row in ids] * steps
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    trainer.accelerator.free_memory()
    return 1e3 * (ends[1] - ends[0]) / TIMED_STEPS


def trainer_gain(kind, device):
    settings, shape = MODELS[kind]
    model = build(kind, settings, device, torch.bfloat16)
    ids = torch.randint(model.config.vocab_size, (2, 32) if device == "cpu" else shape)
    plain = [run(model, ids, device) for run in (in_a_loop, through_trainer)]
    fast = [run(api.optimize(model, quiet=True), ids, device) for run in (in_a_loop, through_trainer)]
    loop, trainer = (f"{before:.1f} to {after:.1f} ms" for before, after in zip(plain, fast, strict=True))
    lost = 100 * (1 - (plain[1] - fast[1]) / (plain[0] - fast[0]))
    what = f"{kind}, gain lost to Trainer (loop {loop}, Trainer {trainer})"
    return Comparison(what, lost, unit="%", target=None if device == "cpu" else 5)


def changing_shapes(kind, device):
    """Batches padded to their longest row, as a data collator makes them. No CUDA graph runs."""
    settings, (rows, longest) = MODELS[kind]
    rows, longest = (2, 64) if device == "cpu" else (rows, longest)
    lengths = [longest, *random.Random(0).sample(range(longest // 2, longest), CHANGING_STEPS - 1)]

    def time_of(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        ids = torch.randint(model.config.vocab_size, (rows, longest), device=device)

        def steps():
            wait(device)
            start = time.perf_counter()
            for length in lengths:
                batch = ids[:, :length].contiguous()
                model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            wait(device)
            return 1e3 * (time.perf_counter() - start) / len(lengths)

        # A long run meets each length many times, and cuDNN makes a plan at the first.
        steps()
        with alone():
            return steps()

    peer = build(kind, settings, device, torch.bfloat16)
    bench_families.compile_by_hand(peer, dynamic=None)
    bench_families.compile_head_with_loss(peer, dynamic=None)
    theirs = time_of(peer)
    ours = time_of(api.optimize(build(kind, settings, device, torch.bfloat16), quiet=True))
    return Comparison(f"{kind}, changing shapes", ours, theirs, HAND, "ms", target=None if device == "cpu" else 1)


def losses_of(model, device, autocast=True):
    """With fp32 weights, on text in which each token is followed by one of four."""
    generator = torch.Generator().manual_seed(0)
    followers, losses = torch.randint(500, (500, 4), generator=generator), []
    rows, length = (2, 16) if device == "cpu" else (16, 256)
    ids = torch.randint(500, (CURVE_STEPS * rows, length), generator=generator)
    for at in range(1, length):
        ids[:, at] = followers[ids[:, at - 1], ids[:, at] % 4]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    for batch in ids.to(device).split(rows):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [statistics.mean(window.tolist()) for window in torch.stack(losses).split(WINDOW)]


def a_last_bit_apart(model):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data = weight.detach().nextafter(torch.full_like(weight, torch.inf).copysign(torch.randn_like(weight)))
    return other


def curve_gap(kind, device):
    model = build(kind, CURVES[kind], device, torch.float32)
    plain, exact = (losses_of(copy.deepcopy(model), device, autocast) for autocast in (True, False))
    noise = max(widest_gap(losses_of(a_last_bit_apart(model), device), plain) for _ in range(NOISE_RUNS))
    fast = losses_of(api.optimize(model, fuse_from=1, quiet=True), device)
    applied = {entry.op for entry in api.optimization_of(model).applied}
    assert device == "cpu" or applied >= {"linear_cross_entropy", "adamw"}, api.optimization_of(model)
    from_fp32 = f"from fp32: ours {widest_gap(fast, exact):.2f}%, plain {widest_gap(plain, exact):.2f}%"
    ends = f"{plain[0]:.3f} to {plain[-1]:.3f}, ours to {fast[-1]:.3f}"
    what = f"{kind}, widest gap of loss curves ({ends}; plain runs a last bit apart: {noise:.2f}%; {from_fp32})"
    return Comparison(what, widest_gap(fast, plain), unit="%", target=1)


def widest_gap(curve, reference):
    return 100 * max(abs(ours / theirs - 1) for ours, theirs in zip(curve, reference, strict=True))


def adamw(device):
    model = build("llama", LLAMA_1B, device, torch.bfloat16)
    ids = torch.zeros(1, 8, dtype=torch.int64, device=device)
    model(input_ids=ids, labels=ids).loss.backward()
    for weight in model.parameters():
        weight.grad.normal_()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    theirs = milliseconds(optimizer.step, device)
    with torch.compiler.set_stance("force_eager"):
        api.optimize(model, quiet=True)(input_ids=ids, labels=ids)
    ours = milliseconds(optimizer.step, device)
    # It reads the weight, its gradient and two averages, and writes all but the gradient.
    rate = 7 * sum(weight.nbytes for weight in model.parameters()) / ours / 1e9
    return Comparison(f"AdamW of llama_1b ({rate:.2f} TB/s)", ours, theirs, "torch's fused", "ms")


class Head(torch.nn.Module):
    def __init__(self, width, classes, has_bias, cap):
        super().__init__()
        self.lm_head, self.cap = torch.nn.Linear(width, classes, has_bias), cap

    def forward(self, hidden, labels):
        return self.loss(self.lm_head(hidden), labels)

    def loss(self, logits, labels):
        return cross_entropy(((logits / self.cap).tanh() * self.cap if self.cap else logits).float(), labels)


def head_and_loss(name, device):
    tokens, width, classes, *rest = (64, 32, 99, *HEADS[name][3:]) if device == "cpu" else HEADS[name]
    with torch.device(device):
        head, labels = Head(width, classes, *rest).bfloat16(), torch.randint(classes, (tokens,))
        hidden = torch.randn(tokens, width, dtype=torch.bfloat16, requires_grad=True)

    def step(loss_of):
        torch.autograd.grad(loss_of(hidden, labels), [hidden, *head.parameters()])

    def whole(hidden, labels):
        return head.loss(linear(hidden, head.lm_head.weight, head.lm_head.bias), labels)

    theirs = milliseconds(partial(step, torch.compile(whole, dynamic=False)), device)
    ours = milliseconds(partial(step, api.optimize(head, quiet=True)), device)
    assert device == "cpu" or [entry.op for entry in api.optimization_of(head).applied] == ["linear_cross_entropy"]
    return Comparison(f"head and loss of {name}", ours, theirs, "compiled as one", "ms")


def measure(device):
    yield adamw(device)
    yield from (head_and_loss(name, device) for name in HEADS)
    yield from (trainer_gain(kind, device) for kind in MODELS)
    yield from (changing_shapes(kind, device) for kind in MODELS)
    yield from (curve_gap(kind, device) for kind in CURVES)
