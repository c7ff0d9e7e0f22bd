"""The fused loss for any model: its head gives logits that are computed only if something reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.accuracy.samples import Sample
from runner.optimize.first_use import difference, rehearse
from runner.optimize.fused import NAME, ops, references
from runner.optimize.fused.blocks import PADDED_TO
from runner.optimize.fused.formula import Formula
from runner.optimize.fused.logits import lazy_logits
from runner.optimize.kernels.ahead import builds_ahead
from runner.optimize.kernels.launch import holds_data
from runner.optimize.ops.declaration import declaration_of
from runner.optimize.ops.witness import Witness
from runner.tensors import autocast_dtype, without_autocast
from runner.torch_private.modules import is_transforming
from runner.workloads.blocks import is_linear

# The gradients are found before a loss scale is known, and would vanish in fp16.
DTYPES = (torch.bfloat16, torch.float32)
CHECKED_ROWS, CHECKED_CLASSES = 144, 4 * PADDED_TO
# The corner's second label. Like -100 it is no multiple of 16, for which Triton would build another kernel.
IGNORED = 7


def for_matmul(tensor: Tensor, *, copy: bool = False) -> Tensor:
    dtype = tensor.dtype if tensor.dtype == torch.float64 else autocast_dtype(tensor.device) or tensor.dtype
    return tensor.to(dtype, copy=True) if copy else tensor.to(dtype)


@dataclass(eq=False)
class FusedHead:
    target: str
    witness: Witness
    fuse_from: int
    """The least number of logits."""
    calls: int = 0
    _differences: dict[object, str | None] = field(default_factory=dict)

    def forward(self, head: nn.Linear, input: Tensor) -> Tensor:
        if not self._takes(head, input):
            output: Tensor = type(head).forward(head, input)
            return output
        # The logits may be read after the optimizer's step, or after FSDP2 has freed the weight.
        weight, bias = (None if each is None else for_matmul(each, copy=True) for each in (head.weight, head.bias))
        assert weight is not None
        return lazy_logits(for_matmul(input), weight, bias, self._loss, self._note_read)

    def _takes(self, head: nn.Linear, hidden: Tensor) -> bool:
        trains = torch.is_grad_enabled() and (hidden.requires_grad or head.weight.requires_grad)
        if not trains or is_transforming() or torch.jit.is_tracing():
            return False
        if hidden.dim() < 2 or hidden.numel() * head.out_features < self.fuse_from * head.in_features:
            return False
        is_plain = is_linear(head) and type(hidden) is Tensor and type(head.weight) in (Tensor, nn.Parameter)
        if not is_plain or hidden.is_nested or hidden.shape[-1] != head.in_features:
            self.witness.pass_over(self.target, NAME, "its head is sharded or quantised")
            return False
        dtypes = {for_matmul(each.new_empty(0)).dtype for each in (hidden, *head.parameters())}
        if len(dtypes) > 1 or not dtypes <= set(DTYPES):
            self.witness.pass_over(self.target, NAME, "the fused loss takes bf16 and fp32")
            return False
        return True

    def _note_read(self) -> None:
        if not self.calls:
            self.witness.pass_over(self.target, NAME, "something other than a plain cross-entropy reads its logits")

    def _loss(self, formula: Formula, labels: Tensor, ignored: int, reduction: str) -> Tensor | None:
        with without_autocast(labels.device):
            x, weight, bias, cap = formula.inputs(), formula.weight, formula.bias, formula.outer or 0.0
            if abs((factor := formula.inner * (cap or 1)) - 1) > 1e-9:
                x, bias = x * factor, None if bias is None else bias * factor
            if reason := self._difference(x, weight, bias, cap):
                self.witness.pass_over(self.target, NAME, f"at its first use the fused loss was wrong: {reason}")
                return None
            self.calls += 1
            declared = declaration_of(ops.linear_cross_entropy)
            assert declared
            self.witness.expect(self.target, declared.name, NAME, lambda: declared.calls, ran=holds_data(x) or None)
            count, is_mean = (labels != ignored).sum(), reduction == "mean"
            scale = 1 / count.clamp(min=1) if is_mean else x.new_ones((), dtype=torch.float32)
            loss = _call(ops.linear_cross_entropy, labels, scale, ignored, cap, x, weight, bias)
            # With no label that counts, torch's gradients are zero, even if the caller divides the loss by zero.
            return torch.where(count > 0, loss, torch.nan if is_mean else 0.0)

    def _difference(self, x: Tensor, weight: Tensor, bias: Tensor | None, cap: float) -> str | None:
        kind = (x.dtype, bias is None, bool(cap), x.requires_grad, weight.requires_grad)
        if holds_data(x) and kind not in self._differences:
            ours, plain, corner = _on_a_corner(x, weight, bias, cap)
            rehearse(ours, corner)
            self._differences[kind] = difference(ours, plain, corner)
        return self._differences.get(kind)


def _on_a_corner(x: Tensor, weight: Tensor, bias: Tensor | None, cap: float) -> tuple[Any, Any, Sample]:
    """Our loss, torch's, and a corner of the matrices that is aligned as they are, so that the same kernels run."""
    classes = min(len(weight), CHECKED_CLASSES + len(weight) % PADDED_TO)
    corner = [x[:CHECKED_ROWS], weight[:classes], None if bias is None else bias[:classes]]
    labels = torch.arange(min(len(x), CHECKED_ROWS), device=x.device) * 7 % classes
    given = (labels, x.new_ones((), dtype=torch.float32), IGNORED, cap)
    ours, plain = (partial(_call, each, *given) for each in (ops.linear_cross_entropy, references.linear_cross_entropy))
    return ours, plain, Sample(corner)


def start_building(head: nn.Linear, device: torch.device) -> None:
    """The kernels that this head will most likely need, while the blocks before it get theirs."""
    dtype = for_matmul(torch.empty(0, dtype=head.weight.dtype, device=device)).dtype
    if builds_ahead(device) and dtype in DTYPES:
        zeros = partial(torch.zeros, dtype=dtype, device=device, requires_grad=True)
        classes = CHECKED_CLASSES + head.out_features % PADDED_TO
        x, weight = zeros(CHECKED_ROWS, head.in_features), zeros(classes, head.in_features)
        with without_autocast(device):
            ours, _, corner = _on_a_corner(x, weight, None if head.bias is None else zeros(classes), 0.0)
            rehearse(ours, corner)


def forward_through(fused: FusedHead) -> Callable[[nn.Linear, Tensor], Tensor]:
    def forward(self: nn.Linear, input: Tensor) -> Tensor:
        return type(self).forward(self, input) if torch.compiler.is_compiling() else fused.forward(self, input)

    return forward


def _call(
    loss: Any, labels: Tensor, scale: Tensor, ignored: int, cap: float, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    needs_dw = weight.requires_grad or (bias is not None and bias.requires_grad)
    result: Tensor = loss(x, weight, labels, scale, ignored, x.requires_grad, needs_dw, False, bias, cap)
    return result
