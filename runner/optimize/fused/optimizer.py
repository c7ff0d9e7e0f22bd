"""Has torch's fused AdamW call our kernel. The optimizer, its state and its hooks stay torch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from runner.optimize.fused import NAME
from runner.optimize.kernels import adamw
from runner.optimize.kernels.ahead import awaiting_builds, builds_ahead, rehearsal
from runner.optimize.ops.witness import Witness
from runner.torch_private import operators, tensors
from runner.undo import UndoLog

TARGET, OP = "AdamW", "adamw"
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SETTINGS = ("lr", "beta1", "beta2", "weight_decay", "eps")
FROM_ELEMENTS = 2**22
"""Below it the host is the limit, and torch's kernel is the quicker to launch."""
CHECKED_ELEMENTS = 3 * adamw.BLOCK - 5


@dataclass(eq=False)
class AdamWSwap:
    witness: Witness
    calls: int = 0
    is_right: dict[torch.dtype, bool] = field(default_factory=dict)

    serving: ClassVar[list[tuple["AdamWSwap", Callable[[Tensor], bool]]]] = []
    patch: ClassVar[UndoLog] = UndoLog()

    def install(self, owns: Callable[[Tensor], bool], undo: UndoLog) -> None:
        """For the groups whose first weight it `owns`. Swaps can be undone in any order."""

        def release() -> None:
            self.serving.remove((self, owns))
            if not self.serving:
                self.patch.unwind()

        if not self.serving:
            tensors.wrap_fused_adamw(_step, self.patch)
        self.serving.append((self, owns))
        undo.defer("the optimizer's kernel", release)

    @staticmethod
    def start_building(dtype: torch.dtype, device: torch.device) -> None:
        if builds_ahead(device) and dtype in DTYPES:
            with rehearsal():
                like, steps = torch.empty(1, dtype=dtype, device=device), [torch.empty(1, dtype=torch.float32)]
                adamw.adamw(like, adamw.table_of(*[[like]] * 4, steps) or (), *[0.5] * len(SETTINGS))

    def step(self, original: Callable[..., None], lists: Sequence[Sequence[Tensor]], options: dict[str, Any]) -> bool:
        weights, grads, means, squares, _, steps = lists
        # A dispatch mode, such as the FLOP counter, cannot see a Triton kernel.
        if operators.mode_counter()() or sum(weight.numel() for weight in weights) < FROM_ELEMENTS:
            return False
        reason = _why_not(weights[0], options)
        if not reason and (table := adamw.table_of(weights, grads, means, squares, steps)):
            dtype, settings = weights[0].dtype, [options[name] for name in SETTINGS]
            with torch.cuda.device_of(weights[0]):
                if dtype not in self.is_right:
                    self.is_right[dtype] = _agrees(original, weights[0], options)
                if self.is_right[dtype]:
                    self.witness.expect(TARGET, OP, NAME, lambda: self.calls, ran=True)
                    adamw.adamw(weights[0], table, *settings)
                    torch.autograd.graph.increment_version([*weights, *means, *squares])
                    self.calls += 1
                    return True
            reason = "at its first use, the kernel's result differed from torch's"
        self.witness.pass_over(TARGET, NAME, reason or "its tensors are strided, unaligned or of mixed dtypes")
        return False


def _step(original: Callable[..., None], *lists: Sequence[Tensor], **options: Any) -> None:
    swap = next((swap for swap, owns in AdamWSwap.serving if lists[0] and owns(lists[0][0])), None)
    if not (swap and swap.step(original, lists, options)):
        original(*lists, **options)


def _why_not(weight: Tensor, options: dict[str, Any]) -> str | None:
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.dtype not in DTYPES:
        return "its weights are sharded, or not in bf16, fp16 or fp32"
    if options["amsgrad"] or options["maximize"] or options["found_inf"] is not None:
        return "it uses amsgrad, maximize or a GradScaler"
    if any(isinstance(options[name], Tensor) for name in SETTINGS):
        return "its learning rate or betas are tensors"
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a device graph is being captured"
    return None


def _agrees(original: Callable[..., None], like: Tensor, options: dict[str, Any]) -> bool:
    """With the user's settings, but a rate that moves a weight by more than its rounding."""
    values = torch.randn(4, CHECKED_ELEMENTS, generator=torch.Generator().manual_seed(0), device="cpu")
    values[3].square_().add_(0.5)
    ours, theirs = ([[each.to(like.device, like.dtype, copy=True)] for each in values] for _ in range(2))
    steps, options = [like.new_full((), 3, dtype=torch.float32)], options | {"lr": 1.0}
    original(*theirs, [], steps, **options)
    table = adamw.table_of(*ours, steps)
    assert table
    with awaiting_builds():
        adamw.adamw(like, table, *(options[name] for name in SETTINGS))
    rounding = max(2 * torch.finfo(like.dtype).eps, 1e-4)
    return all(torch.allclose(one[0], other[0], rounding, rounding) for one, other in zip(ours, theirs, strict=True))
