"""A user's training loop on a real Llama, with one cause of lost time planted in it, or none: its healthy twin."""

import time
from dataclasses import dataclass, replace

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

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


def twins(cause, size, slow_seconds=0.05):
    """The job with the cause, and the same without it. `size` is the model's width."""
    usual, long = Job(size, 4, size // 2), Job(size, 1, 4 * size)
    healthy, change = {
        "input_wait": (usual, {"load_seconds": slow_seconds}),
        "host_bound": (usual, {"host_seconds": slow_seconds}),
        "unfused_attention": (long, {"attention": "eager"}),
        "dense_mask": (long, {"has_dense_mask": True}),
        "recompute": (usual, {"checkpoints": True}),
        "optimizer": (Job(2 * size, 1, 8), {"fuses_optimizer": False}),
        "padding": (usual, {"padded_to": 2 * size}),
        "synchronisation": (replace(usual, layers=8, host_seconds=slow_seconds / 50), {"syncs": True}),
        "unaligned_matmul": (replace(usual, vocabulary=50304), {"vocabulary": 50257}),
        "wide_dtype": (usual, {"in_fp32": True}),
    }[cause]
    return replace(healthy, **change), healthy


ON_ANY_DEVICE = ("input_wait", "host_bound", "unfused_attention", "dense_mask", "recompute", "optimizer", "padding")
ON_AN_ACCELERATOR = ("synchronisation", "unaligned_matmul", "wide_dtype")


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
        num_attention_heads=max(2, job.width // 64),
        vocab_size=job.vocabulary,
        use_cache=False,
        attn_implementation=job.attention,
    )
    dtype = torch.float32 if job.in_fp32 or device == "cpu" else torch.bfloat16
    model = LlamaForCausalLM(config).to(device, dtype).train()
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
    return model


def measure(job, device, folder, steps=STEPS):
    """The case, as JSON data."""
    torch.manual_seed(0)
    model, more = _model(job, device), {}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=job.fuses_optimizer or None)
    if job.has_dense_mask:
        more["attention_mask"] = torch.ones(1, 1, job.seq, job.seq, dtype=torch.bool, device=device).tril()
    with api.measure(folder) as result:
        for batch in DataLoader(Batches(job, steps), batch_size=None, pin_memory=device != "cpu"):
            inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
            model(**inputs, **more, labels=inputs["input_ids"]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert result["status"] == "ok", result["error"]
    return result["cases"][0]
