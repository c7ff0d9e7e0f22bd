"""Small workloads for the tests of predictions."""

from functools import cache

import msgspec
import torch
from torch import nn

from runner import conf
from runner.dtypes import DType
from runner.results.presets import Preset
from runner.workloads.callables.recipe import CallableRecipe
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.recipe import BuildOptions
from runner.yaml_files import read_yaml

HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY, LAYERS, BATCH, SEQ = 128, 512, 8, 4, 1024, 8, 2, 128
LLAMA = {
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
}
LAYER_WEIGHTS = HIDDEN * (2 * HIDDEN + 2 * HIDDEN * KV_HEADS // HEADS + 3 * MLP + 2)
WEIGHTS = LAYERS * LAYER_WEIGHTS + 2 * VOCABULARY * HIDDEN + HIDDEN
FP32 = DType("fp32", "float32", "fp32")
AMP = DType("amp_bf16", "float32", "bf16", "bfloat16")
MIXED = DType("mixed_bf16", master_weights=True)


@cache
def preset(name="h200"):
    return msgspec.convert(read_yaml(conf.FOLDER / "soc" / f"{name}.yaml"), Preset)


def hf(model_type="llama", config=LLAMA, dtype=None, layout=None, **settings):
    model = HfModel(model_type=model_type, config=config, **({"batch": BATCH, "seq": SEQ} | settings))
    return HfRecipe(model, BuildOptions(dtype or DType(), layout=layout))


def callable_recipe(build, step="train", dtype=None):
    return CallableRecipe(build, build.__name__, step, BuildOptions(dtype or DType()))


def own_training_step(device, dtype):
    """As users write one: its own autocast, optimizer and logging."""
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 256)).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, (torch.randn(64, 256, device=device),)


def reads_its_data(device, dtype):
    linear = nn.Linear(64, 64, device=device, dtype=dtype)
    return (lambda x: linear(x[x[:, 0] > 0])), (torch.randn(32, 64, device=device, dtype=dtype),)
