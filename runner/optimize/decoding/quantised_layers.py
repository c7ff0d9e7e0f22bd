"""Our Triton kernels for quantised layers, inside the forward of a model that our loop does not know."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.optimize.decoding.int8 import is_int8
from runner.optimize.decoding.triton_operators import MOST_TOKENS, Matrix, TritonOperators, _as_numbers, matrix_of
from runner.optimize.quantise import quantised
from runner.undo import UndoLog

STACKS = ("gate_up_proj", "down_proj")


class QuantisedLayers(TritonOperators):
    def install(self, model: Any, undo: UndoLog, *, in_forward: bool) -> None:
        """Our loop has these kernels already, and lacks only the one that dequantises experts for a prompt."""
        for module in list(model.modules()):
            if in_forward and (weight := quantised(module)) and (is_int8([module]) or matrix_of(module)):
                undo.set_attribute(weight, "forward", partial(self._linear, module))
            stacks = {name: each for name in STACKS if quantised(module, name) and (each := matrix_of(module, name))}
            for name, matrix in stacks.items():
                undo.set_attribute(quantised(module, name), "dequantise", partial(_dequantised, matrix))
            if in_forward and len(stacks) == len(STACKS) and _is_usual(module):
                undo.set_attribute(module, "forward", partial(self._experts, module, module.forward))

    def _linear(self, linear: Any, x: Tensor, _bias: Tensor | None = None) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], len(linear.quantised_weight.data))
        return self.project(x.reshape(-1, x.shape[-1]).contiguous(), [linear]).view(*x.shape[:-1], -1)

    def _experts(self, experts: Any, own_forward: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        """Few tokens read only the experts that they chose. Many would read them all."""
        if len(x) > MOST_TOKENS:
            return own_forward(x, chosen, shares)
        chosen = chosen.to(torch.int32).contiguous()

        def product(rows: Tensor, name: str) -> Tensor:
            matrix = matrix_of(experts, name)
            assert matrix
            result = self._multiply_few(rows.contiguous(), [matrix], chosen=chosen)
            return result + getattr(experts, f"{name}_bias")[chosen.flatten()] if experts.has_bias else result

        hidden = experts._apply_gate(product(x.repeat_interleave(chosen.shape[1], 0), "gate_up_proj"))
        return (product(hidden, "down_proj").unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)


def _dequantised(stack: Matrix) -> Tensor:
    rows = stack._replace(data=stack.data.flatten(0, 1)) if stack.offsets is not None else stack
    return _as_numbers(rows).view(*stack.data.shape[:2], -1)


def _is_usual(experts: Any) -> bool:
    """transformers marks the experts whose forward is a gate and up, its own `_apply_gate`, and a down."""
    is_marked = hasattr(experts, "_apply_gate") and hasattr(experts, "has_bias")
    return is_marked and not getattr(experts, "has_post_expert_norm", False)
