"""The operators of a layer on Ascend: torch_npu's fused ones, within the limits that their manuals give."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.devices.base import Device
from runner.devices.npu import Npu
from runner.optimize.decoding.cache import LayerCache, Lengths
from runner.optimize.decoding.merging import merged_weight
from runner.optimize.decoding.operators import Operators
from runner.optimize.decoding.structure import Activation, Attention, Moe, Norm

ROTARY_MUL_LIMIT = 1000
MOST_QUERIES_A_KEY, WIDEST_HEAD = 64, 512
# Of npu_grouped_matmul: one tensor comes out, and the groups divide its rows.
ONE_OUTPUT, GROUPS_OF_ROWS = 2, 0


class NpuOperators(Operators):
    name = "torch_npu"

    def __init__(self, device: Device, is_step: bool) -> None:
        super().__init__(device, is_step)
        self._attended_slots: list[int] | None = None
        """Of each attention call, while a graph is captured."""

    def capture(self, step: Callable[[], object], lengths: Lengths) -> Callable[[], object]:
        """The attention operator takes its lengths from the host, so each replay first renews them in the graph."""
        assert isinstance(self.device, Npu)
        self._attended_slots = slots = list[int]()
        replay = self.device.capture_updatable_graph(step)
        self._attended_slots = None
        return lambda: replay([{"actual_seq_lengths_kv": _filled(lengths, each)} for each in slots])

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        gain = norm.module.weight.float() + norm.offset if norm.offset else norm.module.weight
        normed: Tensor = torch.ops.npu.npu_rms_norm(x, gain, norm.eps)[0]
        return normed if residual is None else normed + residual

    def linears(self, x: Tensor, linears: Sequence[Any]) -> Tensor:
        biases = [linear.bias for linear in linears if getattr(linear, "bias", None) is not None]
        if len(linears) == 1 or len(biases) not in (0, len(linears)) or (weight := merged_weight(linears)) is None:
            return super().linears(x, linears)
        return functional.linear(x, weight, torch.cat(biases) if biases else None)

    def gate(self, both: Tensor, activation: Activation) -> Tensor:
        return torch.ops.npu.npu_swiglu(both) if activation == "silu" else super().gate(both, activation)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if max(len(heads), heads.shape[2]) >= ROTARY_MUL_LIMIT:
            return super().rotate(heads, cos, sin)
        rotated: Tensor = torch.ops.npu.npu_rotary_mul(heads, cos, sin)
        return rotated

    def store(self, stored: Tensor, new: Tensor, slots: Tensor) -> None:
        torch.ops.npu.scatter_update_(stored, slots, new, 2)

    def attend_cache(self, query: Tensor, attention: Attention, cache: LayerCache, lengths: Lengths) -> Tensor:
        is_within = attention.heads <= MOST_QUERIES_A_KEY * attention.key_heads and attention.width <= WIDEST_HEAD
        if query.dtype == torch.float32 or not is_within:
            return super().attend_cache(query, attention, cache, lengths)
        if self._attended_slots is not None:
            self._attended_slots.append(cache.slots)
        mixed: Tensor = torch.ops.npu.npu_fused_infer_attention_score(
            query.reshape(len(query), attention.heads, 1, attention.width).contiguous(),
            cache.keys,
            cache.values,
            actual_seq_lengths_kv=_filled(lengths, cache.slots),
            num_heads=attention.heads,
            num_key_value_heads=attention.key_heads,
            scale=attention.scale,
            input_layout="BNSD",
        )[0]
        return mixed

    def chosen_experts(self, x: Tensor, moe: Moe, chosen: Tensor, shares: Tensor) -> Tensor:
        """The choices sorted by expert, with nothing read back to the host."""
        gate_up, down, flat = moe.experts.gate_up_proj, moe.experts.down_proj, chosen.flatten()
        # The chip sorts integers only on its slow AI CPU.
        order = flat.float().argsort()
        ends = (flat <= torch.arange(len(down), device=x.device)[:, None]).sum(1)
        hidden = self.gate(_grouped_matmul(x.index_select(0, order // moe.top_k), gate_up, ends), moe.activation)
        results = _grouped_matmul(hidden, down, ends).index_select(0, order.float().argsort())
        return (results.view(*chosen.shape, -1) * shares[..., None]).sum(1).to(x.dtype)


def _filled(lengths: Lengths, slots: int) -> list[int]:
    return [min(length + 1, slots) for length in lengths.on_host]


def _grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    result: Tensor = torch.ops.npu.npu_grouped_matmul(
        [x], [weights.mT], group_list=ends, split_item=ONE_OUTPUT, group_type=GROUPS_OF_ROWS
    )[0]
    return result
