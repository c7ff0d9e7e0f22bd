"""Liger's functions, with the arguments of the parts of Llama that they replace."""

from typing import Any

from liger_kernel.transformers import functional as liger
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from runner.optimize import llama

__all__ = ["liger_linear_cross_entropy", "liger_rms_norm", "liger_rope", "liger_swiglu"]


def liger_rms_norm(module: Any, hidden_states: Tensor) -> Any:
    return liger.liger_rms_norm(hidden_states, module.weight, module.variance_epsilon)


def liger_swiglu(module: Any, x: Tensor) -> Any:
    return module.down_proj(liger.liger_swiglu(module.gate_proj(x), module.up_proj(x)))


def liger_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return liger.liger_rope(query, key, cos, sin)


def liger_linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Any:
    return liger.liger_fused_linear_cross_entropy(x, weight, labels)


def reference_liger_linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(linear(x, weight).float(), labels)


def _mean_loss(head: Any, hidden: Tensor, targets: Tensor) -> Any:
    return liger_linear_cross_entropy(hidden, head.weight, targets)


def model_forward(self: Any, labels: Tensor, **inputs: Any) -> Any:
    return llama.loss_without_logits(self, labels, inputs, _mean_loss)
