"""The kernels as functions of contiguous matrices. A device's own module overrides what it can do better."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from runner.optimize.kernels.cross_entropy import cross_entropy_kernel
from runner.optimize.kernels.launch import block_for, blocks_in, launch
from runner.optimize.kernels.rms_norm import rms_norm_backward_kernel, rms_norm_kernel
from runner.optimize.kernels.rope import rope_kernel
from runner.optimize.kernels.rows import scale_rows_kernel, sum_rows
from runner.optimize.kernels.swiglu import swiglu_backward_kernel, swiglu_kernel
from runner.torch_private import tensors

Scales = tuple[Tensor, ...]
"""Of two float8 operands. Others have none."""


class Normed(NamedTuple):
    normed: Tensor
    total: Tensor
    inverse_rms: Tensor


class Finish(NamedTuple):
    """What makes logits of a head's product: cap * tanh((product + bias) / cap)."""

    bias: Tensor | None = None
    """-inf marks a class that only pads the vocabulary. No cap lifts it."""
    cap: float = 0.0
    """0 for none."""

    def apply(self, logits: Tensor) -> Tensor | None:
        """In place. Gives the slope of the cap."""
        if self.bias is not None:
            logits += self.bias
        if not self.cap:
            return None
        tanh = logits.div(self.cap).tanh_()
        torch.mul(tanh, self.cap, out=logits)
        if self.bias is not None:
            logits.masked_fill_(self.bias.isneginf(), -torch.inf)
        return tanh.square_().neg_().add_(1)


NO_FINISH = Finish()


def matmul(x: Tensor, weight: Tensor, scales: Scales = (), fast: bool = True, **out: Tensor) -> Tensor:
    """x @ weight.T. `fast` lets a float8 matmul accumulate in less than float32."""
    if not scales:
        return x @ weight.T
    result: Tensor = tensors.scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast, **out)
    return result


def has_wide_range(dtype: torch.dtype) -> bool:
    return dtype != torch.float16


@dataclass(frozen=True)
class Kernels:
    """The default sizes fit a 192 KiB on-chip buffer."""

    widest_norm: int = 4096
    norm_programs: int = 48
    """Of the norm's backward kernel."""
    norm_elements_per_warp: int = 512
    rope_elements: int = 512
    swiglu_tile: tuple[int, int] = (2, 1024)
    loss_block: int = 4096
    loss_warps: int = 8
    loss_bytes: int = 2**31
    """For one chunk of logits and their gradients."""

    def rms_norm(
        self,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        eps: float,
        dtype: torch.dtype,
        copy: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> Normed:
        """The norm of x + branch, in `dtype`. `copy` is filled with that sum too."""
        rows, width = x.shape
        total = x if branch is None else torch.empty_like(x)
        normed = torch.empty_like(x, dtype=dtype)
        inverse_rms = x.new_empty(rows, dtype=torch.float32)
        launch(
            rms_norm_kernel, rows, x, branch, weight, normed, total, copy, inverse_rms, amax, rows, eps,
            **self._row_options(width),
        )  # fmt: skip
        return Normed(normed, total, inverse_rms)

    def rms_norm_backward(
        self, grad_out: Tensor, grad_skip: Tensor, total: Tensor, weight: Tensor, inverse_rms: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `total`, with `grad_skip` added, and of the weight."""
        rows, width = total.shape
        grad = torch.empty_like(total)
        shares = total.new_empty((self.norm_programs, width), dtype=torch.float32)
        launch(
            rms_norm_backward_kernel, self.norm_programs,
            grad_out, grad_skip, total, weight, inverse_rms, grad, shares, rows, **self._row_options(width),
        )  # fmt: skip
        return grad, sum_rows(shares[None], weight.dtype).view(weight.shape)

    def _row_options(self, width: int) -> dict[str, int]:
        block = block_for(width)
        return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // self.norm_elements_per_warp, 1), 16)}

    def rope(self, merged: Tensor, cos: Tensor, sin: Tensor, key_width: int) -> list[Tensor]:
        """Rotated queries, rotated keys and values, each a matrix with a row for every token."""
        tokens, width = merged.shape
        separate = [merged.new_empty((tokens, each)) for each in (width - 2 * key_width, key_width, key_width)]
        self._rotate(merged, separate, cos, sin, None, backward=False)
        return separate

    def rope_backward(self, separate: list[Tensor], cos: Tensor, sin: Tensor, amax: Tensor | None) -> Tensor:
        merged = separate[0].new_empty((separate[0].shape[0], sum(each.shape[1] for each in separate)))
        self._rotate(merged, separate, cos, sin, amax, backward=True)
        return merged

    def _rotate(
        self, merged: Tensor, separate: list[Tensor], cos: Tensor, sin: Tensor, amax: Tensor | None, backward: bool
    ) -> None:
        tokens, (positions, head_width) = merged.shape[0], cos.shape
        half_block = block_for(head_width // 2)
        launch(
            rope_kernel, tokens, merged, *separate, cos, sin, amax, tokens, positions,
            QUERY_HEADS=separate[0].shape[1] // head_width, KEY_HEADS=separate[1].shape[1] // head_width,
            HALF=head_width // 2, HALF_BLOCK=half_block, HEAD_BLOCK=max(self.rope_elements // half_block, 1),
            BACKWARD=backward, num_warps=max(self.rope_elements // 256, 1),
        )  # fmt: skip

    def swiglu(self, gate: Tensor, up: Tensor, amax: Tensor | None = None, slope_amax: Tensor | None = None) -> Tensor:
        hidden = torch.empty_like(gate)
        tiles, options = self._tiles(gate)
        launch(swiglu_kernel, tiles, gate, up, hidden, amax, slope_amax, *gate.shape, **options)
        return hidden

    def gated_matmul(
        self, x: Tensor, gate_weight: Tensor, up_weight: Tensor, scales: Scales = (), amaxes: tuple[Tensor, ...] = ()
    ) -> list[Tensor]:
        """silu(x @ gate_weight.T) * (x @ up_weight.T), and then what else `gated_grads` needs."""
        gate, up = matmul(x, gate_weight, scales), matmul(x, up_weight, scales)
        hidden = self.swiglu(gate, up, *amaxes)
        return [hidden, gate] if has_wide_range(x.dtype) else [hidden, gate, up]

    def gated_grads(self, grad_out: Tensor, down_weight: Tensor, kept: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The gradients of gate and up, from that of hidden @ down_weight.T."""
        hidden, gate, *up = kept
        grad_hidden = grad_out @ down_weight
        grad_gate, grad_up = grad_hidden, torch.empty_like(grad_hidden)
        tiles, options = self._tiles(gate)
        launch(
            swiglu_backward_kernel, tiles, grad_hidden, gate, up[0] if up else hidden, grad_gate, grad_up, *gate.shape,
            KEPT_HIDDEN=not up, **options,
        )  # fmt: skip
        return grad_gate, grad_up

    def _tiles(self, matrix: Tensor) -> tuple[int, dict[str, int]]:
        rows, columns = self.swiglu_tile
        tiles = blocks_in(matrix.shape[0], rows) * blocks_in(matrix.shape[1], columns)
        return tiles, {"ROWS": rows, "COLUMNS": columns}

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, ignored: int, losses: Tensor, grads: Tensor | None
    ) -> Tensor:
        """Fills `losses`, and `grads` if given. Gives the factor that each row of those still needs."""
        rows, classes = logits.shape
        factors = torch.empty_like(losses)
        launch(
            cross_entropy_kernel, rows, logits, labels, losses, grads, factors, rows, ignored,
            CLASSES=classes, BLOCK=min(self.loss_block, block_for(classes)),
            NORMALISE=not has_wide_range(logits.dtype), num_warps=self.loss_warps,
        )  # fmt: skip
        return factors

    def copies_of_logits(self, x: Tensor, weight: Tensor) -> int:
        """How many matrices of that size `logit_grads` holds."""
        return 2

    def logit_grads(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        ignored: int,
        losses: Tensor,
        scales: Scales = (),
        finish: Finish = NO_FINISH,
    ) -> tuple[Tensor, Tensor]:
        """Fills `losses`. Gives the gradients of x @ weight.T, and the factor that each of their rows still needs."""
        logits = matmul(x, weight, scales)
        slope, grads = finish.apply(logits), torch.empty_like(logits)
        factors = self.cross_entropy(logits, labels, ignored, losses, grads)
        return grads if slope is None else grads.mul_(slope), factors

    def scale_rows(self, x: Tensor, factors: Tensor, result: Tensor) -> Tensor:
        tiles, options = self._tiles(x)
        launch(scale_rows_kernel, tiles, x, factors, result, *x.shape, **options)
        return result

    def scaled(self, x: Tensor, factor: Tensor) -> Tensor:
        """A matrix times a float32 scalar."""
        return x * factor


@cache
def kernels_for(device: torch.device) -> Kernels:
    """On a CPU, Triton's interpreter runs the portable kernels; on `meta` they only give shapes."""
    if device.type in ("cpu", "meta"):
        return Kernels()
    found: Kernels = import_module(f"{__package__}.{device.type}").kernels_on(device)
    return found
