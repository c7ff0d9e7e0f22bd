"""The options of a training step, on one device."""

import copy

import pytest
import torch

from runner.devices.cpu import Cpu
from runner.dtypes import DType
from runner.errors import InputError
from runner.timing.memory import peak_memory
from runner.undo import UndoLog
from runner.workloads.blocks import checkpoint_blocks
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.recipe import BuildOptions
from tests.parallel.ranks import FP32, MIXED, SMALL
from tests.sample_code import LINEAR

COUNTED = "pipeline=[workload,flops]"


def build(dtype, **settings):
    model = HfModel(model_type="llama", config=SMALL, seq=16, **settings)
    return HfRecipe(model, BuildOptions(dtype)).build("cpu", UndoLog())


def test_master_weights_keep_the_updates_that_bf16_rounds_away():
    mixed, plain = build(MIXED), build(DType())
    for instance in (mixed, plain):
        instance.module.model.norm.weight.data.fill_(2**-7)
        for _ in range(8):
            instance.step()
    # bf16 has a spacing of 3e-5 below that value, and each step moves a weight by 1e-5.
    assert (plain.module.model.norm.weight == 2**-7).all()
    assert (mixed.module.model.norm.weight != 2**-7).float().mean() > 0.8
    assert {state["exp_avg"].dtype for state in mixed.optimizer.state.values()} == {torch.float32}


def test_accumulating_and_clipping_are_torchs():
    instance = build(FP32, accumulation=3, clip_norm=0.5)
    model = copy.deepcopy(instance.module)
    loss = model(**instance.kwargs).loss
    loss.backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 1
    torch.testing.assert_close(instance.step(), loss.detach())
    for ours, theirs in zip(instance.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_accumulation_multiplies_the_work_and_the_tokens(run_here):
    case = run_here(*LINEAR, COUNTED, "workload.step=train", "workload.accumulation=5", "workload.tokens=4").case
    assert (case["flops"]["model"], case["tokens"], case["work"]["accumulation"]) == (5 * 5 * 2 * 4 * 16 * 16, 20, 5)


def saved_bytes(instance):
    return peak_memory(Cpu(), instance.evaluate, holder=())


def test_selective_checkpointing_recomputes_no_matmul_and_still_saves_memory(run_here):
    choices = (False, "selective", True)
    none, selective, full = (run_here(COUNTED, f"workload.checkpointing={each}").case["flops"] for each in choices)
    assert none["model"] == selective["model"] == full["model"]
    assert none["hardware"] == selective["hardware"] < full["hardware"]
    config = SMALL | {"num_hidden_layers": 8}
    recipes = (HfRecipe(HfModel(model_type="llama", config=config, seq=256, checkpointing=each)) for each in choices)
    none, selective, full = (saved_bytes(recipe.build("cpu", UndoLog())) for recipe in recipes)
    assert full < selective < 0.7 * none


def test_lora_trains_only_its_adapters(run_here):
    case = run_here(COUNTED, "workload.lora=true", "workload.lora_rank=8").case
    # Each of a layer's seven matrices gets rank x (inputs + outputs) weights.
    adapters = 2 * 8 * (2 * (128 + 128) + 2 * (128 + 64) + 3 * (128 + 256))
    assert case["size"]["state_bytes"] - case["size"]["parameter_bytes"] == 3 * 2 * adapters
    assert case["work"]["lora_rank"] == 8


@pytest.mark.parametrize(
    "overrides",
    [
        "checkpointing=some",
        "accumulation=0",
        "clip_norm=-1",
        "step=forward accumulation=2",
        "step=backward clip_norm=1",
    ],
)
def test_bad_settings_are_named(run_here, overrides):
    with pytest.raises(InputError, match=r"workload\.(checkpointing|accumulation|clip_norm|step)"):
        run_here(*(f"workload.{each}" for each in overrides.split()))


def test_selective_checkpointing_keeps_no_buffer_that_is_used_again():
    class Reuses(torch.nn.Linear):
        """As Inductor's code does."""

        def forward(self, x):
            with torch.no_grad():
                scale = torch.mm(x, self.weight, out=torch.empty_like(x)).mul_(2)
            return super().forward(x) * scale

    plain = torch.nn.Sequential(Reuses(4, 4), Reuses(4, 4))
    checkpoint_blocks(model := copy.deepcopy(plain), selective=True)
    x = torch.randn(3, 4)
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), [*each.parameters()]) for each in (model, plain)))
