"""What is left to do to the gradients after FSDP2 has reduced them, and their norm over all ranks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from runner.parallel.meshes import Meshes
from runner.tensors import local_part
from runner.torch_private import tensors


@dataclass
class Gradients:
    meshes: Meshes
    factors: dict[float, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """FSDP2 averages over a weight's own mesh. These weights' meshes are not as large as the number of batches."""
    summed: list[Tensor] = field(default_factory=list)
    """Weights that every rank of a tensor group has whole, and uses on its own tokens or heads."""

    @torch.no_grad()
    def finish(self) -> None:
        for factor, weights in self.factors.items():
            if factor != 1 and (grads := _local_grads(weights)):
                tensors.foreach_mul_(grads, factor)
        if grads := _local_grads(self.summed):
            flat = torch.cat([grad.flatten() for grad in grads])
            torch.distributed.all_reduce(flat, group=self.meshes.tensor_group)
            parts = flat.split([grad.numel() for grad in grads])
            tensors.foreach_copy_(grads, [part.view_as(grad) for part, grad in zip(parts, grads, strict=True)])

    def norm(self, grads: dict[Tensor, Tensor]) -> Tensor:
        """Each value counts once, however many ranks have it."""
        layout, summed = self.meshes.layout, set(self.summed)
        by_copies = defaultdict(list)
        for weight, grad in grads.items():
            by_copies[layout.replicas * (layout.tensor if weight in summed else 1)].append(grad)
        squares = [torch.nn.utils.get_total_norm(each).float() ** 2 / copies for copies, each in by_copies.items()]
        total = torch.stack(squares).sum()
        torch.distributed.all_reduce(total)
        return total.sqrt()


def _local_grads(weights: Iterable[Tensor]) -> list[Tensor]:
    grads = (local_part(weight.grad) for weight in weights if weight.grad is not None)
    return [grad for grad in grads if grad.numel()]
