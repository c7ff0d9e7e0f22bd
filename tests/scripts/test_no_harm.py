"""Code that takes unusual ways through torch computes the same bits while it is counted, and gets `count`'s FLOPs."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from runner import api
from runner.stages.flops import count


@torch.library.custom_op("no_harm::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda _, grad: 2 * grad)


class Tagged(torch.Tensor):
    pass


def selectively(model, x):
    saved = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint.checkpoint(lambda x: model.linear(x).sin(), x, use_reentrant=False, context_fn=saved)


def under_a_mode(model, x):
    with FlopCounterMode(display=False):
        return model.linear(x)


def penalty(model, x):
    (grad,) = torch.autograd.grad(model.linear(x.requires_grad_()).tanh().sum(), x, create_graph=True)
    return grad.square()


def indexed(model, x):
    y = model.linear(x).clone()
    y[y < 0] = 0.1
    y[:, [1, 2]] += torch.tensor(3, device=x.device) + len(y.nonzero().tolist()) // 7
    return torch.where(y > 1, y, 0.3).clamp(max=2).div(3, rounding_mode=None) ** 1.7 + torch.arange(8).to(y) / 3


def in_half(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (model.linear(x) * 0.1 + 1 / 3).lerp(model.linear(x), 0.3) - 1.7 * model.linear(x)


def packed(model, x):
    rows = nn.utils.rnn.pack_padded_sequence(x, [4, 3, 3, 1], batch_first=True)
    return model.lstm(rows)[0].data


FORMS = {
    "prod and cumprod": lambda model, x: model.linear(x).prod(-1) + model.linear(x).cumprod(-1).sum(-1),
    "convolution": lambda model, x: functional.interpolate(model.conv(x[None]), scale_factor=1.5, mode="bilinear"),
    "recurrent": lambda model, x: model.lstm(x)[0],
    "packed": packed,
    "attention": lambda model, x: model.encoder(x, src_key_padding_mask=torch.arange(4).to(x).expand(4, 4) > 2),
    "reentrant": lambda model, x: checkpoint.checkpoint(model.encoder, model.linear(x), use_reentrant=True),
    "selective": selectively,
    "mode": under_a_mode,
    "penalty": penalty,
    "vmap": lambda model, x: torch.vmap(torch.func.grad(lambda row: model.linear(row).sin().sum()))(x),
    "subclass": lambda model, x: model.linear(x.as_subclass(Tagged)),
    "custom op": lambda model, x: twice(model.linear(x)),
    "indexing": indexed,
    "autocast": in_half,
    "complex": lambda model, x: (torch.fft.rfft(model.linear(x)).conj() * (1 + 2j)).abs(),
    "sparse": lambda model, x: torch.sparse.mm(x[0].T.relu().to_sparse(), model.linear(x[0])),
    "linalg": lambda model, x: torch.linalg.svdvals(model.linear(x)) + torch.einsum("bij,bij->bi", x, x),
    "random": lambda model, x: model.linear(x)[torch.randperm(4)] * torch.rand_like(x).bernoulli(),
    "script": lambda model, x: model.scripted(x),
}


class Model(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.linear, self.lstm = FORMS[form], nn.Linear(8, 8), nn.LSTM(8, 8, batch_first=True)
        self.conv = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        with warnings.catch_warnings(action="ignore"):
            self.scripted = torch.jit.trace(nn.Linear(8, 8), torch.ones(4, 4, 8)) if form == "script" else None

    def forward(self, x):
        return self.form(self, x).float().mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("form", FORMS)
def test_the_same_bits_and_the_same_count(tmp_path, monkeypatch, form, device):
    monkeypatch.setattr("runner.timing.ceiling.SIZES", (128,))

    def train():
        torch.manual_seed(0)
        model, x = Model(form).to(device), torch.randn(4, 4, 8, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=True)
        for _ in range(5):
            model(x).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, x

    bare, _ = train()
    with api.measure(tmp_path) as result:
        model, x = train()
    assert result["status"] == "ok", result["error"]
    # A GPU adds some gradients in no fixed order.
    within = 1e-3 if device == "cuda" and form in ("convolution", "attention", "reentrant", "sparse") else 0
    torch.testing.assert_close(model.state_dict(), bare.state_dict(), rtol=within, atol=100 * within)
    assert result["cases"][0]["flops"]["model"] == count(lambda: model(x).backward()).model
