"""dtype=fp8: torchao's float8 training, with one dynamic scale for each tensor, in every linear layer that fits."""

from functools import partial

from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from runner.errors import RunError
from runner.results.records import Float8Layers
from runner.undo import UndoLog

# Float8 matmuls take only sizes that are multiples of this.
ALIGNMENT = 16


def quantise(model: object, undo: UndoLog) -> Float8Layers:
    """In place, until `undo` unwinds."""
    root = model if isinstance(model, nn.Module) else nn.Module()
    linears = {name: module for name, module in root.named_modules() if type(module) is nn.Linear}
    fitting = {name: linear for name, linear in linears.items() if _fits(linear)}
    if not fitting:
        raise RunError(
            f"dtype=fp8 found no torch.nn.Linear whose sizes are multiples of {ALIGNMENT}, so nothing would run in "
            "float8. Use dtype=bf16."
        )
    # The weight's gradient multiplies along the tokens, whose count is anything.
    config = Float8LinearConfig(pad_inner_dim=True)
    for linear in fitting.values():
        # Each layer becomes what torchao made of it where it stands, with its hooks and whoever else refers to it.
        converted = convert_to_float8_training(linear, config=config)
        for name in vars(converted).keys() - vars(linear).keys():
            undo.set_attribute(linear, name, getattr(converted, name))
        undo.defer("a float8 layer", partial(setattr, linear, "__class__", nn.Linear))
        linear.__class__ = type(converted)
    return Float8Layers(len(fitting), [name for name in linears if name not in fitting])


def _fits(linear: nn.Linear) -> bool:
    return linear.in_features % ALIGNMENT == linear.out_features % ALIGNMENT == 0 and "forward" not in vars(linear)
