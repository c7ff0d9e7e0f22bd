"""CUDA graphs under `api.optimize`, against the same compiled code without them."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner import api
from runner.optimize.compile.capture import owners_of_saved

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, scale):
        return x + scale * self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, recomputes=False):
        states, scale = [x], x.mean(0, keepdim=True).expand_as(x)
        for block in self.blocks:
            states.append(
                checkpoint(block, states[-1], scale, use_reentrant=False) if recomputes else block(states[-1], scale)
            )
        return states


def plain(loss_of, _):
    loss_of().backward()


def accumulating(loss_of, _):
    for _ in range(2):
        loss_of().backward()


def interleaved(loss_of, _):
    first, second = loss_of(), loss_of()
    first.backward()
    (second + loss_of()).backward()


def retaining(loss_of, _):
    (loss := loss_of()).backward(retain_graph=True)
    other = loss_of()
    loss.backward()
    other.backward()


def evaluating(loss_of, model):
    with torch.no_grad():
        model.eval()
        loss_of()
    model.train()
    loss_of().backward()


def resized(loss_of, _):
    loss_of(rows=24).backward()


def recomputing(loss_of, _):
    loss_of(recomputes=True).backward()


def train(model, unusual):
    """Gives all that the loop could keep: every hidden state, and the weights."""
    kept, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.05)

    def loss_of(rows=32, **options):
        states = model(torch.randn(rows, WIDTH, device="cuda", requires_grad=True), **options)
        kept.extend(states)
        return states[-1].square().mean() + states[1].mean()

    torch.manual_seed(0)
    for step in range(16):
        (unusual if step in (4, 15) else plain)(loss_of, model)
        optimizer.step()
        optimizer.zero_grad()
    return [*kept, *model.parameters()]


@pytest.mark.cuda
@pytest.mark.parametrize("unusual", [accumulating, interleaved, retaining, evaluating, resized, recomputing])
def test_graphs_change_no_result(unusual):
    pair = [model := Stack().cuda(), copy.deepcopy(model)]
    found = [train(api.optimize(each, graphs=each is model, quiet=True), unusual) for each in pair]
    records = list(map(api.optimization_of, pair))
    for record in records:
        record.undo()
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert ["CUDA graphs" in str(record) for record in records] == [True, False]


def test_a_capture_keeps_the_saved_activations_and_not_the_outputs():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x)
            return x * x

    output = Square.apply(torch.ones(4, requires_grad=True))
    storages = [weakref.ref(each.untyped_storage()) for each in (*output.grad_fn.saved_tensors, output)]
    owners = owners_of_saved([output])
    del output
    assert [storage() is not None for storage in storages] == [True, False]
    del owners
    assert storages[0]() is None
