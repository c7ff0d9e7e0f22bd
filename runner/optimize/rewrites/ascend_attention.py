"""On Ascend, attention with a mask, a bias or sinks goes to `npu_fusion_attention`.

torch_npu's own SDPA uses that operator too. But it computes every tile under a boolean mask, and falls back to plain
matmuls for any other. With no mask it needs no help.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from runner.optimize.ops.declaration import Declaration
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.attention import Attention, find_masked_attention, find_plain_attention
from runner.optimize.rewrites.match import Builder, Match, SteppedAsideError
from runner.optimize.rewrites.nodes import sizes, value
from runner.optimize.rewrites.ops.ascend_attention import ascend_attention

# From the operator's manual.
MOST_HEADS = 256


class AscendAttention(Attention):
    can_be_packed = False

    @property
    def fits_our_kernels(self) -> bool:
        if self.cap or self.causal or not super().fits_our_kernels:
            return False
        return sizes(self.query)[1] <= MOST_HEADS and sizes(self.value)[3] <= sizes(self.query)[3]

    @property
    def needs_our_kernels(self) -> bool:
        return bool(self.mask or self.sinks)

    def by_our_kernels(self, ours: Declaration, build: Builder, dtype: torch.dtype) -> Node:
        # torch_npu returns one, which CANN leaves unfilled.
        if self.mask and value(self.mask).requires_grad:
            raise SteppedAsideError("npu_fusion_attention gives no gradient for a bias")
        given = [*(build.cast(each, dtype) for each in (self.query, self.key, self.value)), self.mask, self.sinks]
        return build(ours, *given, _is_given(self.mask), self.scale, dropout=self.dropout)


def _is_given(mask: Node | None) -> bool:
    """Inside a graph, the compiler reuses memory without counting the writes."""
    if not mask or mask.op != "placeholder" or not nodes.is_tensor(mask):
        return False
    written = (nodes.storage(each) for node in mask.graph.nodes for each in nodes.written_by(node))
    return not any(each is nodes.storage(mask) for each in written)


def find_attention(graph: Graph) -> Iterator[Match]:
    """A window and packed documents take other paths than a random mask does, so the check tries each."""
    for find in (find_masked_attention, find_plain_attention):
        for match in find(graph, ascend_attention, AscendAttention):
            square = sizes(match.outputs[0])[-2:-1] * 2
            given = [each for each in match.inputs_of(match.old) if _is_given(each) and each not in match.examples]
            masks = [each for each in given if sizes(each)[-2:] == square and not value(each).requires_grad]
            variants = [dict.fromkeys(masks, partial(_causal_mask, first)) for first in (_window, _documents) if masks]
            yield replace(match, variants=variants)


def _causal_mask(first_key: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    position = torch.arange(like.shape[-1], device=like.device)
    visible = ((position <= position[:, None]) & (position >= first_key(position)[:, None])).expand(like.shape)
    return torch.where(visible, 0.0, -torch.inf).to(like.dtype) if like.is_floating_point() else visible.to(like.dtype)


def _window(position: Tensor) -> Tensor:
    return position - len(position) // 4


def _documents(position: Tensor) -> Tensor:
    return position - position % (len(position) // 3 + 1)
