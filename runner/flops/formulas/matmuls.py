"""Matrix products: plain, batched, accumulating, grouped, quantised and sparse."""

from functools import cache
from itertools import zip_longest
from math import prod
from typing import Any

import torch
from torch import Tensor

from runner.flops.values import values_of
from runner.flops.work import Formula, Work
from runner.torch_private import dispatch


def _broadcast(*shapes: Any) -> list[int]:
    columns = zip_longest(*[reversed(shape) for shape in shapes], fillvalue=1)
    return [max(sizes) if all(sizes) else 0 for sizes in columns][::-1]


@cache
def _per_multiply_add(dtype: torch.dtype) -> int:
    # A complex one takes four real ones, and an fp4 element holds two numbers.
    return 8 if dtype.is_complex else 4 if "_x2" in str(dtype) else 2


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided and not tensor.is_mkldnn


def matmul(a: Tensor, b: Tensor, *_: Any, **__: Any) -> int:
    """With the first two arguments of `torch.matmul`: vectors, matrices, and batches that broadcast."""
    if a.is_nested or b.is_nested:
        return sum(
            map(matmul, *(each if each.dim() > 2 else [each] * (a if a.is_nested else b).size(0) for each in (a, b)))
        )
    rows, columns = a.shape[-2] if a.dim() > 1 else 1, b.shape[-1] if b.dim() > 1 else 1
    if _is_sparse(a) or _is_sparse(b):
        if _is_sparse(a) and _is_sparse(b):
            raise NotImplementedError("the work of a product of two sparse matrices depends on where their values are")
        return _per_multiply_add(a.dtype) * (
            dispatch.stored_values(a) * columns if _is_sparse(a) else rows * dispatch.stored_values(b)
        )
    batch = prod(_broadcast(a.shape[:-2], b.shape[:-2])) if a.dim() > 2 or b.dim() > 2 else 1
    return _per_multiply_add(a.dtype) * batch * rows * a.shape[-1] * columns


def addmm(bias: Tensor, a: Tensor, b: Tensor, *_: Any, **__: Any) -> int:
    return matmul(a, b)


def zero(*_: Any, **__: Any) -> int:
    """For what holds no matrix work."""
    return 0


def _projection(x: Tensor, out_features: int) -> int:
    return _per_multiply_add(x.dtype) * x.numel() * out_features


def linear(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    """With the arguments of `torch.nn.functional.linear`."""
    return _projection(input, len(weight) if weight.dim() > 1 else 1)


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> int:
    """With the arguments of `torch._grouped_mm`. Whatever lies past the last offset is in no group."""
    if a.dim() == b.dim() == 3:
        return matmul(a, b)
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    ends = None if offs is None else values_of(offs)
    if ends is not None:
        end = int(ends[-1]) if len(ends) else 0
        rows, inner, columns = (
            (end, inner, columns) if b.dim() == 3 else (rows, inner, end) if a.dim() == 3 else (rows, end, columns)
        )
    return _per_multiply_add(a.dtype) * rows * inner * columns


def _trilinear(*args: Any) -> int:
    """A bilinear layer or one of its gradients: a product of the weight with one input, then with the other."""
    shapes = []
    for tensor, expanded in zip(args[:3], args[3:6], strict=True):
        shape = list(tensor.shape)
        for dim in sorted(expanded):
            shape.insert(dim, 1)
        shapes.append(shape)
    # Only the product over every index counts. What is left is smaller by a whole dimension, like a bias.
    return 2 * prod(_broadcast(*shapes))


def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, *_: Any) -> int:
    return matmul(x1, x2.mT) if p == 2 else 0


def _triangular_solve(triangle: Tensor, sides: Tensor, left: bool = True, **_: Any) -> int:
    """Half a product, as BLAS counts it. Chunked linear attention uses it."""
    return (matmul(triangle, sides) if left else matmul(sides, triangle)) // 2


def _packed_linear(x: Tensor, *rest: Any) -> Work:
    """The weight is opaque, but for the method that gives it back."""
    packed = next(each for each in rest if isinstance(each, torch.ScriptObject))
    weight = torch.ops.quantized.linear_unpack(packed)[0]
    return Work(linear(x, weight), dtype="int8" if weight.is_quantized else None)


def _as_int8(formula: Formula) -> Formula:
    return lambda *args, **kwargs: Work(formula(*args, **kwargs), dtype="int8")  # type: ignore[arg-type]


def _by_scales(x: Tensor, weight: Tensor, group: int, scales: Tensor, *_: Any) -> int:
    """Each device packs 4-bit weights in its own way. The scales have a column for each output."""
    return _projection(x, scales.shape[1])


def _linear_cross_entropy(x: Tensor, weight: Tensor, *rest: Any) -> Work:
    """With a reduction, the gradients are found beside the logits. With none, the backward pass makes those again."""
    logits, is_reduced = linear(x, weight), isinstance(rest[3], str)
    gradients = logits * (x.requires_grad + weight.requires_grad)
    return Work(logits, backward=Work(gradients, recomputed=0 if is_reduced else logits))


def _out_dtype(op: Any, dtype: torch.dtype, *args: Tensor) -> int | Work | None:
    """It runs one operator with a wider accumulator."""
    formula = FORMULAS.get(dispatch.name_of(op))
    return formula(*args) if formula else 0 if torch.Tag.pointwise in op.tags else None


def _each(formula: Formula, namespace: str, names: str) -> dict[str, Formula]:
    return {f"{namespace}::{name}": formula for name in names.split()}


FORMULAS: dict[str, Formula] = {
    **_each(matmul, "aten", "mm bmm mv dot vdot matmul _scaled_mm _scaled_mm_v2 hspmm _sparse_sparse_matmul"),
    **_each(addmm, "aten", "addmm addmm_ baddbmm baddbmm_ addbmm addbmm_ addmv addmv_ _addmm_activation"),
    **_each(addmm, "aten", "_sparse_addmm sspaddmm"),
    **_each(lambda _, u, v, **__: _projection(u, len(v)), "aten", "addr addr_"),
    **_each(linear, "aten", "linear mkldnn_linear _weight_int8pack_mm"),
    **_each(_by_scales, "aten", "_weight_int4pack_mm _weight_int4pack_mm_for_cpu"),
    **_each(_by_scales, "aten", "_weight_int4pack_mm_with_scales_and_zeros"),
    **_each(_distances, "aten", "_cdist_forward _euclidean_dist"),
    **_each(_packed_linear, "_quantized", "linear linear_dynamic"),
    **_each(_packed_linear, "quantized", "linear linear_relu linear_leaky_relu linear_tanh linear_dynamic"),
    **_each(_packed_linear, "quantized", "linear_relu_dynamic linear_dynamic_fp16 linear_relu_dynamic_fp16"),
    **_each(_packed_linear, "quantized", "linear_with_input_q_dq_qweight_dq_output_fp32"),
    **_each(_packed_linear, "quantized", "linear_with_input_q_dq_qweight_dq_relu_output_fp32"),
    **_each(lambda x, w, *_: _projection(x, w.numel() // x.shape[-1]), "onednn", "linear_dynamic_fp16"),
    **_each(lambda x, w, *_: _projection(x, w.numel() // x.shape[-1]), "onednn", "linear_relu_dynamic_fp16"),
    "onednn::qlinear_pointwise": _as_int8(lambda x, _, __, w, *rest: _projection(x, w.numel() // x.shape[-1])),
    "aten::linalg_solve_triangular": _triangular_solve,
    "aten::_int_mm": matmul,
    "aten::_foreach_mm": lambda lefts, rights: sum(map(matmul, lefts, rights)),
    "aten::_grouped_mm": grouped_mm,
    "aten::_scaled_grouped_mm": lambda a, b, *rest, **_: grouped_mm(a, b, *rest[2:3]),
    "aten::_scaled_grouped_mm_v2": lambda a, b, *rest, **_: grouped_mm(a, b, *rest[6:7]),
    "aten::_trilinear": lambda *args, **_: _trilinear(*args),
    "aten::_mixed_dtypes_linear": lambda x, _, scale, **__: _projection(x, len(scale)),
    "aten::_dyn_quant_matmul_4bit": _as_int8(lambda x, *rest: _projection(x, rest[-1])),
    "aten::_cdist_backward": lambda grad, x1, x2, p, _: _distances(x1, x2, p),
    "aten::sparse_sampled_addmm": lambda pattern, a, b, **_: 2 * dispatch.stored_values(pattern) * a.shape[-1],
    "aten::matmul_backward": lambda grad, a, b, needed: matmul(a, b) * sum(needed),
    "aten::linear_backward": lambda x, grad, weight, needed: linear(x, weight) * sum(needed[:2]),
    "aten::mkldnn_linear_backward": lambda x, grad, weight, needed: linear(x, weight) * sum(needed[:2]),
    "aten::mkldnn_linear_backward_input": lambda size, grad, weight: _projection(grad, size[-1]),
    "aten::mkldnn_linear_backward_weights": lambda grad, x, weight, _: linear(x, weight),
    "higher_order::out_dtype": _out_dtype,
    "torch_nn::_linear_cross_entropy_batch_chunked": _linear_cross_entropy,
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction": _linear_cross_entropy,
    "inductor::_mm_plus_mm": lambda a, b, c, d, _: matmul(a, b) + matmul(c, d),
    "mkl::_mkl_linear": lambda x, _, weight, *rest: linear(x, weight),
    "mkldnn::_linear_pointwise": lambda x, *rest: linear(x, rest[0] if len(rest) == 5 else rest[1]),
    "quantized::matmul": matmul,
    "quantized::linear_dynamic_fp16_unpacked_weight": linear,
    "quantized::int4mm_packed_weight_cpu": _by_scales,
    "transformers::grouped_mm_fallback": grouped_mm,
    "transformers::grouped_mm_fallback_backward": lambda x, weight, offs, _: 2 * grouped_mm(x, weight, offs),
}
