"""Expert parallelism: each token goes to the ranks that hold its experts, and comes back. None is dropped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.parallel.exchange import keep_own_part, send_rows
from runner.parallel.meshes import Axis
from runner.torch_private import dispatch


def split_experts(experts: Any, axis: Axis) -> list[nn.Parameter]:
    """Gives the weights that are now parts."""
    experts.num_experts //= axis.size
    experts.forward = partial(_routed, experts.forward, experts.num_experts, axis)
    return [keep_own_part(experts, name, 0, axis) for name, _ in list(experts.named_parameters())]


# The sizes of the messages depend on the routing, and the host must know them.
@torch.compiler.disable
def _routed(
    forward: Callable[..., Tensor],
    own_experts: int,
    axis: Axis,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    chosen, (tokens, top_k) = top_k_index.flatten(), top_k_index.shape
    order = chosen.float().argsort(stable=True)  # Ascend sorts integers on its slow CPU cores.
    leaving = chosen.new_zeros(axis.size * own_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    arriving = send_rows(leaving, [own_experts] * axis.size, [own_experts] * axis.size, axis)
    if chosen.is_meta or torch.distributed.get_backend() == "fake":
        # From torch 2.13 on, it answers with counts that no set of ranks could have sent.
        arriving = leaving
    if chosen.is_meta or isinstance(chosen, dispatch.FakeTensor):
        sent = received = [-(-len(chosen) // axis.size)] * axis.size
        order = order.new_empty(sum(sent))
    else:
        sent, received = torch.stack([leaving, arriving]).view(2, axis.size, -1).sum(2).tolist()
    rows = send_rows(hidden_states.index_select(0, order // top_k), sent, received, axis)
    expert_of_row = torch.arange(len(arriving), device=rows.device).remainder(own_experts)
    expert_of_row = expert_of_row.repeat_interleave(arriving, output_size=len(rows))
    results = send_rows(_through(forward, rows, expert_of_row).contiguous(), received, sent, axis)
    by_token = results.new_empty(len(chosen), results.shape[1]).index_copy_(0, order, results).view(tokens, top_k, -1)
    return (by_token * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _through(forward: Callable[..., Tensor], rows: Tensor, expert_of_row: Tensor) -> Tensor:
    if len(rows):
        return forward(rows, expert_of_row[:, None], rows.new_ones(len(rows), 1))
    # A rank that gets no token must still have gradients, or the others would wait for it.
    return _through(forward, torch.nn.functional.pad(rows, (0, 0, 0, 1)), expert_of_row.new_zeros(1))[:0]
