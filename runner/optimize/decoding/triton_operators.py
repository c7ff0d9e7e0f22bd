"""The operators of a layer as Triton kernels. A step of one sequence takes six launches a layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from runner.devices.base import Device
from runner.optimize.decoding import tiles
from runner.optimize.decoding.cache import LayerCache, Lengths
from runner.optimize.decoding.int8 import is_int8, project_int8
from runner.optimize.decoding.operators import Operators
from runner.optimize.decoding.structure import Activation, Attention, Moe, Norm, is_plain
from runner.optimize.kernels.decode_attention import attend_kernel, fill_cache_kernel, join_kernel
from runner.optimize.kernels.decode_integers import integer_matvec_kernel
from runner.optimize.kernels.decode_matmul import dequantise_kernel, matmul_kernel
from runner.optimize.kernels.decode_matvec import matvec_kernel
from runner.optimize.kernels.decode_rows import gate_kernel, mix_kernel, norm_kernel, route_kernel
from runner.optimize.kernels.launch import block_for, blocks_in
from runner.optimize.kernels.overlap import EARLY, LATE
from runner.optimize.kernels.portable import kernels_for
from runner.optimize.quantise import quantised

MOST_TOKENS = 64
"""From here on cuBLAS is as fast."""
MOST_TOKENS_APART = {0: 1, 8: 2, 4: 4}
"""By the bits of integer weights: up to here a product for each token is faster than converting them for a matmul."""
LEAST_GATED_MATMUL_TOKENS = 1024
ROW_BLOCK = 1024
LEAST_DOT = 16
MMA_COLUMNS = 128
LEAST_SHARED_BYTES = 64 * 1024
# With enough processors that it also splits the context.
INTERPRETER = tiles.Chip(8, LEAST_SHARED_BYTES)


class Matrix(NamedTuple):
    """Weights where they lie, in the layout of `QuantisedWeight`. Experts have one more axis in front."""

    data: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None
    bias: Tensor | None = None

    @property
    def bits(self) -> int:
        """Of integer weights, else 0."""
        return 0 if self.scales is None else 8 if self.offsets is None else 4

    @property
    def rows(self) -> int:
        return self.data.shape[-2]

    @property
    def depth(self) -> int:
        return self.data.shape[-1] * (2 if self.bits == 4 else 1)

    @property
    def group(self) -> int:
        return 0 if self.offsets is None else self.depth // self.offsets.shape[-1]

    def halves(self) -> list["Matrix"]:
        parts = [(None, None) if each is None else each.chunk(2, -2) for each in self[:3]]
        biases = (None, None) if self.bias is None else self.bias.chunk(2)
        return [Matrix(*half) for half in zip(*parts, biases, strict=True)]


def matrix_of(module: Any, name: str = "weight") -> Matrix | None:
    """None for weights that only the module's own code can multiply by."""
    bias = getattr(module, "bias", None)
    if weight := quantised(module, name):
        matrix = None if weight.format.math else Matrix(weight.data, weight.scales, weight.offsets, bias)
    else:
        data = getattr(module, name, None)
        matrix = Matrix(data, bias=bias) if type(data) is torch.nn.Parameter else None
    if matrix is None or not matrix.data.is_contiguous() or matrix.data.data_ptr() % 16:
        return None
    # The kernels read rows 16 bytes at a time, and so 32 weights of 4 bits must share a scale.
    is_aligned = matrix.data.shape[-1] * matrix.data.element_size() % 16 == 0
    return matrix if is_aligned and matrix.group in (0, 32, 64, 128, 256) else None


def matrices_of(linears: Sequence[Any]) -> list[Matrix]:
    """Empty unless one launch can serve them all."""
    found = [matrix for each in linears if (is_plain(each) or quantised(each)) and (matrix := matrix_of(each))]
    kinds = {(matrix.data.dtype, matrix.group, matrix.bias is None) for matrix in found}
    return found if len(found) == len(linears) and len(kinds) == 1 else []


class TritonOperators(Operators):
    name = "triton"

    def __init__(self, device: Device, is_step: bool) -> None:
        super().__init__(device, is_step)
        self.chip, generation = INTERPRETER, 0
        if device.is_accelerator:
            chip = torch.cuda.get_device_properties(device.index)
            shared = getattr(chip, "shared_memory_per_block_optin", LEAST_SHARED_BYTES)
            self.chip, generation = tiles.Chip(chip.multi_processor_count, shared), chip.major
        self.has_bf16_mma, overlaps = generation >= 8, generation >= 9 and hasattr(tl.extra.cuda, "gdc_wait")
        self.overlap: dict[str, int] = {"OVERLAP": EARLY.value, "launch_pdl": True} if overlaps else {"OVERLAP": 0}
        self.late = self.overlap | {"OVERLAP": LATE.value} if overlaps else self.overlap

    def overlap_for(self, tokens: int) -> dict[str, int]:
        return self.late if tokens > 1 else self.overlap

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out, block = torch.empty_like(x), block_for(x.shape[1])
        norm_kernel[(len(x),)](
            x, out, norm.module.weight, residual, norm.eps, WIDTH=x.shape[1], BLOCK=block, GAIN_OFFSET=norm.offset,
            num_warps=min(max(block // 512, 1), 16), **self.overlap_for(len(x)),
        )  # fmt: skip
        return out

    def gate(self, both: Tensor, activation: Activation) -> Tensor:
        width = both.shape[1] // 2
        out = both.new_empty(len(both), width)
        gate_kernel[(len(both), blocks_in(width, ROW_BLOCK))](both, out, width, ROW_BLOCK, activation)
        return out

    def project(
        self,
        x: Tensor,
        linears: Sequence[Any],
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if is_int8(linears):
            return project_int8(self.norm(x, norm) if norm else x, linears, activation, residual, self.overlap)
        if not (matrices := matrices_of(linears)):
            return super().project(x, linears, norm, activation, residual)
        if activation and len(matrices) == 1:
            matrices = matrices[0].halves()
        if self.is_step and len(x) <= MOST_TOKENS:
            return self._multiply_few(x, matrices, norm, activation, residual)
        return self._multiply_many(self.norm(x, norm) if norm else x, matrices, activation, residual)

    def _multiply_many(
        self, x: Tensor, matrices: list[Matrix], activation: Activation | None, residual: Tensor | None
    ) -> Tensor:
        weights, has_bias = [_as_numbers(matrix) for matrix in matrices], matrices[0].bias is not None
        if residual is not None and not has_bias:
            return residual.addmm_(x, weights[0].T)
        if activation == "silu" and not has_bias and len(x) >= LEAST_GATED_MATMUL_TOKENS:
            return kernels_for(x.device).gated_matmul(x, weights[0], weights[1])[0]
        out = x.new_empty(len(x), sum(map(len, weights)))
        for weight, matrix, part in zip(weights, matrices, out.split(list(map(len, weights)), 1), strict=True):
            if matrix.bias is None:
                torch.mm(x, weight.T, out=part)
            else:
                torch.addmm(matrix.bias, x, weight.T, out=part)
        if activation:
            return self.gate(out, activation)
        return out if residual is None else residual.add_(out)

    def _multiply_few(
        self,
        x: Tensor,
        matrices: list[Matrix],
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """With `chosen` experts of [tokens, top k], the result has a row for each choice."""
        first, sizes = matrices[0], [*(matrix.rows for matrix in matrices), 0, 0][:3]
        tokens, top_k = (len(x), 1) if chosen is None else chosen.shape
        out = x.new_empty(tokens * top_k, sizes[0] if activation else sum(sizes))
        data, *others = (tuple(each for each in field if each is not None) for field in zip(*matrices, strict=True))
        rows, bits = sum(sizes), first.bits or 8 * x.element_size()
        shape = (first.depth, *sizes, first.bits, first.group, activation)
        if tokens > (MOST_TOKENS_APART[first.bits] if chosen is None else 1):
            options = tiles.matmul_tiles(rows * top_k, first.depth, bits, tokens, self.chip)
            options["BLOCK"] = max(first.group, options["BLOCK"])
            matmul_kernel[(blocks_in(rows, options["ROWS"]), 1 if chosen is None else len(first.data))](
                self.norm(x, norm) if norm else x, out, data, *others, residual, chosen, tokens, *shape, top_k,
                **self.overlap_for(tokens) | options,
            )  # fmt: skip
            return out
        if first.bits:
            kernel, data = integer_matvec_kernel, tuple(each.view(torch.int32) for each in data)
            options = {"MMA": self.has_bf16_mma and x.dtype == torch.bfloat16 and first.group % MMA_COLUMNS == 0}
            # After a norm's projection comes attention or the down projection, whose programs are few and large.
            options |= self.late if norm else {}
            options |= tiles.integer_tiles(rows, first.depth, bits, self.chip)
            programs = min(options.pop("programs") // len(out) or 1, blocks_in(rows, options["ROWS"]))
        else:
            kernel, options = matvec_kernel, tiles.matvec_tiles(rows, first.depth, bits)
            programs = blocks_in(rows, options["ROWS"])
        kernel[(programs, len(out))](
            x, out, data, *others, residual, chosen, norm and norm.module.weight, norm.eps if norm else 0.0, *shape,
            norm.offset if norm else 0.0, **self.overlap | options,
        )  # fmt: skip
        return out

    def experts(self, x: Tensor, norm: Norm, moe: Moe) -> Tensor:
        router = matrix_of(moe.router)
        gate_up, down = matrix_of(moe.experts, "gate_up_proj"), matrix_of(moe.experts, "down_proj")
        if not (router and gate_up and down and self.is_step):
            return super().experts(x, norm, moe)
        if len(x) > MOST_TOKENS:
            return torch.cat([self.experts(part, norm, moe) for part in x.split(MOST_TOKENS)])
        inputs, folded = (x, norm) if len(x) == 1 else (self.norm(x, norm), None)
        chosen, shares = (x.new_empty(len(x), moe.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
        route_kernel[(len(x),)](
            self._multiply_few(inputs, [router], folded), chosen, shares,
            router.rows, block_for(router.rows), moe.top_k, moe.normalises, num_warps=1, **self.overlap,
        )  # fmt: skip
        hidden = self._multiply_few(inputs, gate_up.halves(), folded, moe.activation, chosen=chosen)
        results, out = self._multiply_few(hidden, [down], chosen=chosen), torch.empty_like(x)
        mix_kernel[(len(x), blocks_in(down.rows, ROW_BLOCK))](
            results, shares, x, out, down.rows, ROW_BLOCK, moe.top_k, **self.overlap
        )
        return out

    def fill_cache(self, qkv: Tensor, attention: Attention, cache: LayerCache, lengths: Lengths) -> list[Tensor]:
        batch, heads, key_heads = len(lengths.on_host), attention.heads, attention.key_heads
        width = len(qkv) // batch
        query, key = (qkv.new_empty(batch, width, each, attention.width) for each in (heads, key_heads))
        fill_cache_kernel[(len(qkv),)](
            qkv, query, key, **_attention_arguments(attention, cache, lengths), width=width, HEAD_BLOCK=8
        )
        return [query, key, qkv.view(batch, width, -1, attention.width)[:, :, heads + key_heads :]]

    def attend_step(self, qkv: Tensor, attention: Attention, cache: LayerCache, lengths: Lengths) -> Tensor:
        batch, width, arguments = len(qkv), attention.width, _attention_arguments(attention, cache, lengths)
        options = tiles.attention_tiles(
            batch * attention.key_heads, cache.slots, width, 8 * qkv.element_size(), self.chip
        )
        if not self.overlap["OVERLAP"] or width * qkv.element_size() % 16:
            options["AHEAD"] = 0
        out, splits = qkv.new_empty(batch, attention.heads * width), options["SPLITS"]
        parts, log_sums = out, None
        if splits > 1:
            parts = qkv.new_empty(batch * attention.heads, splits + 1, width, dtype=torch.float32)
            log_sums = parts.new_empty(parts.shape[:2])
        attend_kernel[(batch * attention.key_heads, splits + (splits > 1))](
            qkv, parts, log_sums, **arguments, scale=attention.scale,
            QUERIES=max(block_for(attention.heads // attention.key_heads), LEAST_DOT),
            **self.overlap_for(batch) | options,
        )  # fmt: skip
        if splits > 1:
            join_kernel[(len(parts),)](
                parts, log_sums, out, width, arguments["BLOCK"], splits, **self.overlap_for(batch)
            )
        return out


def _attention_arguments(attention: Attention, cache: LayerCache, lengths: Lengths) -> dict[str, Any]:
    norm = attention.query_norm
    return cache._asdict() | {
        "lengths": lengths.on_device,
        "slots": cache.slots,
        "query_gain": norm and norm.module.weight,
        "key_gain": attention.key_norm and attention.key_norm.module.weight,
        "eps": norm.eps if norm else 0.0,
        "GAIN_OFFSET": norm.offset if norm else 0.0,
        "HEADS": attention.heads,
        "KEY_HEADS": attention.key_heads,
        "WIDTH": attention.width,
        "BLOCK": max(block_for(attention.width), LEAST_DOT),
    }


def _as_numbers(matrix: Matrix) -> Tensor:
    if matrix.scales is None:
        return matrix.data
    if matrix.offsets is None:
        return matrix.data * matrix.scales
    out, groups, rows = matrix.scales.new_empty(matrix.rows, matrix.depth), matrix.scales.numel(), 32
    dequantise_kernel[(blocks_in(groups, rows),)](*matrix[:3], out, groups, rows, matrix.group)
    return out
