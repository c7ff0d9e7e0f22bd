import pytest
import torch
import transformers
from torch import nn

from runner.workloads.blocks import blocks_of, checkpoint_blocks
from tests.optimize.compile.workloads import Block, Model, Trunk


def paths_of_blocks(model):
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in blocks_of(model)]


def named(**children):
    parent = nn.Module()
    for name, child in children.items():
        parent.add_module(name, child)
    return parent


@pytest.mark.parametrize(
    ("model", "paths"),
    [
        (Model(layers=2), ["trunk.blocks.0", "trunk.blocks.1"]),
        (Model(layers=1), ["trunk.blocks.0"]),
        (nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), ["0", "2"]),
        (named(first=Block(), second=Block(), head=nn.Linear(4, 4)), ["first", "second"]),
        (nn.Sequential(Trunk(2, 0.0), nn.Linear(4, 4)), ["0.blocks.0", "0.blocks.1", "1"]),
        (nn.ModuleDict({"table": nn.Embedding(4, 4), "h": nn.ModuleList([Block(), Block()])}), ["h.0", "h.1"]),
        (named(one=nn.LayerNorm(4), other=nn.LayerNorm(4)), []),
    ],
)
def test_the_blocks_of_a_model(model, paths):
    assert paths_of_blocks(model) == paths


def test_blocks_of_one_class_may_differ():
    with torch.device("meta"):
        model = transformers.T5Model(transformers.T5Config(num_layers=2))
    assert paths_of_blocks(model) == [f"{half}.block.{index}" for half in ("encoder", "decoder") for index in (0, 1)]


def test_checkpointing_a_model_again_adds_no_recomputation():
    model, calls = Model(layers=2), []
    model.trunk.blocks[0].before.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        checkpoint_blocks(model)
    model(torch.randint(50, (2, 4)))[1].backward()
    assert len(calls) == 2
