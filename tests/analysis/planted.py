"""A user's training loop on a real Llama, with one cause of lost time planted in it, or none: its healthy twin."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

from runner import api

STEPS = 24


@dataclass(frozen=True)
class Job:
    width: int
    batch: int
    seq: int
    layers: int = 2
    vocabulary: int = 512
    attention: str = "sdpa"
    has_dense_mask: bool = False
    checkpoints: bool = False
    fuses_optimizer: bool = True
    padded_to: int = 0
    load_seconds: float = 0
    host_seconds: float = 0
    syncs: bool = False
    in_fp32: bool = False
    compiles: bool = False
    has_cache: bool = True
    """With none, transformers waits for the device once a step. With one, each block compiles apart."""
    breaks: bool = False
    copied_bytes: int = 0


def twins(cause, width, slow_seconds=0.05, batch=4):
    """The job with the cause, and the same without it. `slow_seconds` is about the usual job's step."""
    usual, long = Job(width, batch, width // 2), Job(width, 1, 4 * width)
    # On a chip, an eager twin may lose more to its unfused kernels, or to its host, than to the cause.
    is_large, compiled = width > 1024, replace(usual, compiles=True, has_cache=False)
    healthy, change = {
        "input_wait": (usual, {"load_seconds": 2 * slow_seconds}),
        "host_bound": (usual, {"host_seconds": 2 * slow_seconds}),
        "unfused_attention": (replace(long, seq=min(long.seq, 2**23 // width)), {"attention": "eager"}),
        "dense_mask": (long, {"has_dense_mask": True}),
        "recompute": (replace(compiled, compiles=is_large), {"checkpoints": True}),
        "optimizer": (Job(min(2 * width, 6144), 1, 2048 if is_large else 8), {"fuses_optimizer": False}),
        "padding": (replace(usual, seq=width // 4), {"padded_to": width // 2}),
        "synchronisation": (replace(usual, host_seconds=slow_seconds / 2), {"syncs": True}),
        "unaligned_matmul": (replace(usual, vocabulary=50304), {"vocabulary": 50257}),
        "wide_dtype": (replace(usual, batch=max(1, batch // 4)), {"in_fp32": True}),
        "memory_bound_kernels": (compiled, {"compiles": False}),
        "graph_break": (compiled, {"breaks": True}),
        "host_copies": (usual, {"copied_bytes": round(slow_seconds * 2**35)}),
    }[cause]
    return replace(healthy, **change), healthy


ON_ANY_DEVICE = ("input_wait", "host_bound", "unfused_attention", "dense_mask", "recompute", "optimizer", "padding")
ON_AN_ACCELERATOR = (
    "synchronisation",
    "unaligned_matmul",
    "wide_dtype",
    "host_copies",
    "memory_bound_kernels",
    "graph_break",
)


class Batches(torch.utils.data.Dataset):
    def __init__(self, job, steps):
        self.job, self.steps, length = job, steps, job.padded_to or job.seq
        self.batch = {"input_ids": torch.randint(job.vocabulary, (job.batch, length))}
        if job.padded_to:
            self.batch["attention_mask"] = (torch.arange(length) < job.seq).long().expand(job.batch, -1).contiguous()

    def __len__(self):
        return self.steps

    def __getitem__(self, _):
        if self.job.load_seconds:
            time.sleep(self.job.load_seconds)
        return self.batch


def _model(job, device):
    config = LlamaConfig(
        hidden_size=job.width,
        intermediate_size=3 * job.width,
        num_hidden_layers=job.layers,
        num_attention_heads=max(2, job.width // 128),
        vocab_size=job.vocabulary,
        use_cache=job.has_cache,
    )
    dtype = torch.float32 if job.in_fp32 or device == "cpu" else torch.bfloat16
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=job.attention).train()
    if job.checkpoints:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()

    def before_a_block(_, inputs):
        if job.syncs:
            inputs[0].sum().item()
        until = time.perf_counter() + job.host_seconds / job.layers
        while time.perf_counter() < until:
            pass

    for block in model.model.layers if job.syncs or job.host_seconds else ():
        block.register_forward_pre_hook(before_a_block)
    for block in model.model.layers if job.compiles else ():
        for norm in (block.input_layernorm, block.post_attention_layernorm) if job.breaks else ():
            norm.forward = torch.compiler.disable(norm.forward)
        block.compile(dynamic=False)
    if job.compiles:
        model.model.norm.compile(dynamic=False)
    return model


def measure(job, device, folder, steps=STEPS, while_timed=nullcontext):
    """The case, as JSON data."""
    torch.manual_seed(0)
    if job.compiles:
        torch.compiler.reset()
    model, more = _model(job, device), {}
    table = torch.empty(job.copied_bytes, dtype=torch.uint8, pin_memory=device != "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=job.fuses_optimizer or None)
    if job.has_dense_mask:
        more["attention_mask"] = torch.ones(1, 1, job.seq, job.seq, dtype=torch.bool, device=device).tril()

    def train(steps):
        for batch in DataLoader(Batches(job, steps), batch_size=None, pin_memory=device != "cpu"):
            inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
            table.to(device, non_blocking=True)
            model(**inputs, **more, labels=inputs["input_ids"]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    train(1)
    with api.measure(folder) as result, while_timed():
        train(steps)
        torch.get_device_module(device).synchronize()
    assert result["status"] == "ok", result["error"]
    return result["cases"][0]
