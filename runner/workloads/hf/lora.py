"""LoRA on a transformers model, through peft."""

from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from runner.errors import InputError
from runner.workloads.blocks import blocks_of


def add_adapters(model: Any, rank: int) -> None:
    """To every linear layer of the repeated blocks. All other weights are frozen."""
    if find_spec("peft") is None:
        raise InputError("workload.lora needs peft: pip install 'mfu-runner[lora]'.")
    from peft import LoraConfig, inject_adapter_in_model

    inside = {module for block in blocks_of(model) for module in block.modules() if type(module) in (nn.Linear, Conv1D)}
    if not inside:
        raise InputError(f"workload.lora found no linear layer in the blocks of {type(model).__name__}.")
    # peft reads a list as endings of names, and rewrites it for some mixtures of experts. A pattern stays exact.
    pattern = "|".join(name for name, module in model.named_modules() if module in inside)
    is_transposed = any(isinstance(module, Conv1D) for module in inside)
    inject_adapter_in_model(LoraConfig(r=rank, target_modules=pattern, fan_in_fan_out=is_transposed), model)
