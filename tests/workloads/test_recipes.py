"""Each kind of workload builds with no run around it."""

import torch

from runner.devices.cpu import Cpu
from runner.dtypes import DType
from runner.undo import UndoLog
from runner.workloads.callables.recipe import CallableRecipe
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.operators import suite
from runner.workloads.operators.variants import variants
from tests.sample_code import linear

GPT2 = {"n_embd": 32, "n_layer": 4, "n_head": 2, "vocab_size": 99}


def test_a_transformers_model():
    recipe = HfRecipe(HfModel(model_type="gpt2", config=GPT2, batch=2, seq=8))
    assert recipe.build("cpu", UndoLog()).step().isfinite() and recipe.tokens == 16
    halved = recipe.smaller()
    assert (halved.tokens, halved.smaller().describe()["layers"], halved.smaller().smaller()) == (8, 2, None)


def test_a_callable():
    recipe = CallableRecipe(linear, "linear", step="backward", arguments={"width": 8})
    instance = recipe.build("cpu", UndoLog())
    instance.step()
    assert recipe.size.parameters == sum(weight.grad.numel() for weight in instance.parameters()) == 2 * 8 * 8


def test_an_operator():
    (softmax,) = suite.choose(["softmax"], {}, {})
    first, *_ = variants(suite.select(softmax, {}, "core", ["fp32"], large_too=False), "forward", Cpu(), DType())
    assert (first.name, first.why_not) == ("softmax fp32 64x64", None)
    torch.testing.assert_close(first.recipe.build("cpu", UndoLog()).step().sum(1), torch.ones(64))
