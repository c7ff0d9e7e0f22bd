"""Starts the Gluon attention kernels where they apply, and leaves the rest to flash.py's."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from runner.optimize.kernels import hopper_attention_parts as parts
from runner.optimize.kernels.attention_masks import WORD
from runner.optimize.kernels.dropout import threshold_and_boost
from runner.optimize.kernels.flash import Flash, Grads
from runner.optimize.kernels.hopper_attention import hopper_attention_kernel
from runner.optimize.kernels.hopper_attention_grads import attention_grads_kernel
from runner.optimize.kernels.hopper_attention_sums import (
    RECORD,
    ROW_STEP,
    attention_query_sums_kernel,
    attention_records_kernel,
)
from runner.optimize.kernels.launch import blocks_in, for_tma

TILE, BLOCK = parts.TILE.value, parts.BLOCK.value
WIDEST = 2 * TILE
THREE_WARPGROUPS = {"num_warps": 4, "maxnreg": 168}
# The share of the multiprocessors' time that a schedule must fill.
WELL_FILLED = 0.8
# Up to this many elements in a head, the sums of one head for each program stay in the cache.
SMALL_HEAD = 512 * 64


class Schedule(NamedTuple):
    units: int
    turns: int
    shares: int

    @classmethod
    def of(cls, groups: int, length: int, turns: int) -> "Schedule":
        blocks = blocks_in(length, BLOCK)
        shares = blocks_in(blocks, turns)
        return cls(groups * shares, min(turns, blocks), shares)

    def fills(self, programs: int) -> bool:
        return self.units >= WELL_FILLED * blocks_in(self.units, programs) * programs


@cache
def multiprocessors_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def _layout(element_bytes: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128 if element_bytes == 2 else 0, 8 * element_bytes, rank)


def _boxes(tensor: Tensor, *box: int) -> TensorDescriptor:
    shape = [1] * (tensor.ndim - len(box)) + list(box)
    return TensorDescriptor.from_tensor(tensor, shape, _layout(tensor.element_size(), tensor.ndim))


def _steps(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride // ROW_STEP.value for stride in tensor.stride()[:3])


class HopperFlash(Flash):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.width, self.sharers = self.query.shape[3], self.heads // self.key.shape[1]
        self.padded, self.programs = blocks_in(self.width, TILE) * TILE, multiprocessors_of(self.query.device)
        self.applies = self.bias is None and self.cap is None and self.value.shape[3] == self.width <= WIDEST
        jobs = self.batch * self.heads * (blocks_in(max(self.queries, self.keys), BLOCK) + 1)
        self.applies &= jobs < parts.MOST_JOBS

    def forward(self, out: Tensor, tops: Tensor, log_totals: Tensor, sinks: Tensor | None) -> None:
        if not self.applies or self.mask is not None or sinks is not None:
            return super().forward(out, tops, log_totals, sinks)
        step = BLOCK * TILE // self.padded
        query_draws, key_draws = self.draws or (None, None)
        by_key = None if key_draws is None else _boxes(for_tma(key_draws.flatten(0, 1)), step)
        schedule = Schedule.of(self.batch * self.heads, self.queries, 1 + self.causal)
        hopper_attention_kernel[(min(schedule.units, self.programs),)](
            *self._tiles(TILE, self.query), *self._tiles(step, self.key, self.value), *self._tiles(TILE, out),
            tops, log_totals, query_draws, by_key, *threshold_and_boost(self.dropout), self.scale,
            *schedule, self.sharers, CAUSAL=self.causal, **THREE_WARPGROUPS,
        )  # fmt: skip
        return None

    def backward(self, out: Tensor, grad_out: Tensor, grads: Grads, tops: Tensor, log_totals: Tensor) -> None:
        # With dropout, wide heads leave too few registers.
        is_too_wide = self.padded > TILE and self.dropout
        if not self.applies or is_too_wide:
            return super().backward(out, grad_out, grads, tops, log_totals)
        group, schedule, is_by_head = self.plan()
        programs, tiles = min(schedule.units, self.programs), blocks_in(self.queries, TILE)
        planes, (threshold, boost) = self.batch * self.heads, threshold_and_boost(self.dropout)
        records = log_totals.new_empty((planes * tiles, RECORD.value))
        sums = log_totals.new_empty(((programs if is_by_head else planes) * tiles * self.padded // 4, 4 * TILE))
        query_draws, key_draws = self.draws or (None, None)
        attention_records_kernel[(planes * tiles,)](
            out, grad_out, log_totals, query_draws, grads.deltas, records, None if is_by_head else sums, boost,
            _steps(out), _steps(grad_out), self.heads, self.queries, self.width, self.padded,
        )  # fmt: skip
        grad_query = _boxes(grads.query, TILE, TILE)
        with self.by_group(grads, group) as partial:
            attention_grads_kernel[(programs,)](
                *self._tiles(TILE, self.query, grad_out, self.key, self.value), _boxes(records, RECORD.value),
                *((sums, grad_query) if is_by_head else (_boxes(sums, TILE // 4, 4 * TILE), None)),
                *(_boxes(each, TILE, TILE) for each in partial), *self._mask_by_key(), key_draws,
                threshold, boost, self.scale, *schedule, group, self.sharers, CAUSAL=self.causal, **THREE_WARPGROUPS,
            )  # fmt: skip
        if not is_by_head:
            attention_query_sums_kernel[(planes * tiles,)](sums, grad_query, self.scale * boost, self.padded // TILE)
        return None

    def _tiles(self, rows: int, *tensors: Tensor) -> list[TensorDescriptor]:
        return [_boxes(each, rows, self.padded) for each in tensors]

    def plan(self) -> tuple[int, Schedule, bool]:
        """How many heads a job serves, the schedule, and whether a unit is a whole head."""
        planes = self.batch * self.heads
        by_head = Schedule.of(planes, self.keys, blocks_in(self.keys, BLOCK))
        is_small = max(self.queries, self.keys) * self.padded <= SMALL_HEAD
        if is_small and self.mask is None and self.sharers == 1 and by_head.fills(self.programs):
            return 1, by_head, True
        # The heads of a group must agree in their keys' draws and in their mask.
        most = 1 if self.dropout or self.planes[1] > 1 else self.sharers
        turns = 2 if self.causal or self.mask is not None else 1
        for group in range(most, 1, -1):
            schedule = Schedule.of(planes // group, self.keys, turns)
            if most % group == 0 and schedule.fills(self.programs):
                return group, schedule, False
        return 1, Schedule.of(planes, self.keys, turns), False

    def _mask_by_key(self) -> tuple[Any, ...]:
        (batches, heads), (bits, spans) = self.planes, self.parts[1::2]
        if bits is None:
            return None, None, 0, 0
        words = bits.view(batches * heads, -1, blocks_in(self.keys, BLOCK) * BLOCK)
        return _boxes(words, TILE // WORD.value, BLOCK), spans, heads * (batches > 1), int(heads > 1)
