"""A small GPT in a plain loop, with accumulation, evaluation and checkpoints. It prints a digest of its results."""

import argparse
import hashlib
import os
import random
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, LAYERS, HEADS, VOCABULARY, BATCH = 32, 2, 2, 64, 2


def flops(length, batch=BATCH):
    """Forward and backward, with the pairs that a causal mask leaves."""
    weights = LAYERS * 12 * WIDTH**2 + WIDTH * VOCABULARY
    return batch * (6 * weights * length + LAYERS * 12 * WIDTH * length * (length + 1) // 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks, self.recomputes = nn.ModuleList(Block() for _ in range(LAYERS)), recomputes

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(-1, 1).flatten())


def length_at(step, varies):
    return 8 + step * 7 % 23 if varies else 16


def get_batch(length, device, seconds):
    time.sleep(seconds)
    return torch.randint(VOCABULARY, (BATCH, length)).to(device)


def digest(model, losses):
    tensors = [*(weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters())]
    tensors += [*losses, torch.get_rng_state(), torch.tensor(random.random())]
    return hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in tensors)).hexdigest()


def main():
    parser = argparse.ArgumentParser()
    for name, default in {"steps": 20, "accumulate": 1, "pause": 0, "wait": 0.0, "slow-rank": -1}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in ("varies", "recomputes", "amp"):
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("compile", "shard", "device"):
        parser.add_argument(f"--{name}")
    options, _ = parser.parse_known_args()
    torch.manual_seed(0)
    random.seed(0)
    device = options.device or "cpu"
    model = raw = Gpt(options.recomputes).to(device)
    if options.shard:
        torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl")
        options.wait *= int(os.environ["RANK"]) == options.slow_rank
    if options.shard == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif options.shard == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    if options.compile:
        model = torch.compile(model, backend=options.compile)
    losses = []
    for step in range(1, options.steps + 1):
        if options.pause and step % options.pause == 1:
            model.eval()
            with torch.no_grad():
                losses += [model(get_batch(16, device, 0.05)) for _ in range(2)]
            model.train()
            torch.save(raw.state_dict(), "checkpoint.pt")
            time.sleep(0.05)
        for _ in range(options.accumulate):
            with torch.autocast(device, torch.bfloat16, enabled=options.amp):
                loss = model(get_batch(length_at(step, options.varies), device, options.wait))
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    counters = torch._dynamo.utils.counters
    compiled = [counters["frames"]["total"], counters["stats"]["unique_graphs"], counters["graph_break"].total()]
    print(f"digest {digest(raw, losses)} compiled {compiled}\n", end="")
    if options.shard:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
