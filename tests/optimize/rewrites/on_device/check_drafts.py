"""A block is compiled before its rewrites are checked. What fails its check must still never run."""

import copy

import pytest
import torch
from torch import nn

from runner import api
from runner.optimize.kernels import epilogues
from runner.optimize.rewrites import rewriter
from tests.optimize.rewrites.rewriting import DEVICE, DTYPE, assert_agree, result_and_grads


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


@pytest.mark.parametrize(("factor", "kept"), [(1, {"mlp", "norm"}), (1.1, {"norm"})])
def test_a_wrong_rewrite_leaves_the_draft(rewrite, monkeypatch, factor, kept):
    kind = type(epilogues.epilogues_for(torch.device(DEVICE)))
    sound = kind.activated_grads
    monkeypatch.setattr(kind, "activated_grads", lambda *given: [factor * each for each in sound(*given)])
    monkeypatch.setattr(rewriter, "builds_ahead", lambda device: True)
    plain = nn.Sequential(Block(), Block()).to(DEVICE, DTYPE)
    model = api.optimize(copy.deepcopy(plain), backend="aot_eager", fuse_from=1, quiet=True)
    x = torch.randn(32, 64, device=DEVICE, dtype=DTYPE, requires_grad=True)
    found, expected = (result_and_grads(each, [x], [x, *each.parameters()]) for each in (model, plain))
    done = api.optimization_of(model)
    done.undo()
    assert_agree(found, expected)
    assert {entry.op for entry in done.applied} == {*kept, "torch.compile"}, done
