"""Real steps, and real traces of them."""

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.checkpoint import checkpoint

from runner.profiles.sources import find_sources
from runner.traces.job import read_traces


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.up, self.down = attend, nn.Linear(64, 192), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.attend(*heads).transpose(1, 2).flatten(2)
        return x + self.down(functional.gelu(self.up(x)))


def causal(query, key, value, **options):
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, **options)


def blocks(device, attend=causal, reentrant=None, compiled=False, autocast=False, dtype=torch.float32):
    """A training step of two blocks on 2 x 16 tokens."""
    layers = nn.ModuleList([Block(attend), Block(attend)]).to(device, dtype)
    inputs = torch.randn(2, 16, 64, device=device, dtype=dtype, requires_grad=True)

    def forward(x):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            for layer in layers:
                x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return x.float().sum()

    return training(layers, torch.compile(forward) if compiled else forward, inputs)


def convolutions(device):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ConvTranspose2d(8, 4, 3), nn.Conv2d(4, 4, 3, groups=4), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(256, 5)).to(device, torch.bfloat16)
    return training(model, lambda x: model(x).sum(), torch.randn(2, 3, 16, 16, device=device, dtype=torch.bfloat16))


def language_model(device, kind="llama", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=256, num_hidden_layers=2, **sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device, torch.bfloat16)
    tokens = torch.arange(64, device=device).view(2, 32)
    return training(model, lambda x: model(x, labels=x, use_cache=False).loss, tokens)


def training(model, loss_of, inputs):
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step():
        loss_of(inputs).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def record(step, path, device="cpu", steps=2, scheduled=True, record_shapes=True):
    step()
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device == "cuda" else [])]
    options = {"schedule": schedule(wait=0, warmup=1, active=steps + 1)} if scheduled else {}
    with profile(activities=activities, record_shapes=record_shapes, **options) as profiler:
        for _ in range(steps + scheduled):
            step()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return path


def read(path, marker=None):
    return read_traces(find_sources(path), marker).record
