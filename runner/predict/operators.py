"""The kernels that one call of an operator launches. It reads only sizes and strides, so meta tensors will do."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from runner.dtypes import short_name
from runner.flops.operators import Operator, describe, plain_tensors
from runner.flops.traffic import GATHERS, OVERWRITES, SCATTERS, size
from runner.predict.kernels import (
    ITEM_BYTES,
    Attention,
    Convolution,
    GroupedMatmul,
    Kernel,
    Matmul,
    MemoryBound,
    MemoryClass,
)
from runner.torch_private import dispatch

Arguments = dict[str, Any]

# By the names of the two operands in the schema.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_int_mm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
}
ATTENTIONS = {
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_scaled_dot_product_flash_attention_for_cpu": "default",
    "_scaled_dot_product_fused_attention_overrideable": "default",
    "npu_fusion_attention": "default",
}
# The first entry that a name starts with wins.
CLASSES: dict[MemoryClass, tuple[str, ...]] = {
    "optimizer": ("_fused_adam", "_fused_sgd", "_foreach", "_amp_foreach"),
    "norm_backward": (
        *("native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"),
        *("cudnn_batch_norm_backward", "_fused_rms_norm_backward", "npu_rms_norm_backward"),
    ),
    "norm": (
        *("native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm", "cudnn_batch_norm"),
        *("_fused_rms_norm", "npu_rms_norm"),
    ),
    "softmax": ("_softmax", "_log_softmax", "_safe_softmax"),
    "sort": ("sort", "topk", "histc", "bincount", "nonzero", "_unique", "unique", "cumsum", "cumprod"),
    "pool": ("max_pool", "avg_pool", "_adaptive_", "adaptive_", "upsample"),
    "concat": ("cat", "stack", "roll", "constant_pad", "slice_backward", "select_backward", "repeat", "flip"),
    "scatter": ("index_put", "_index_put", "index_add", "index_copy", "scatter"),
    "fill": ("fill", "zero", "ones", "full", "new_zeros", "new_ones", "new_full", "arange"),
}
REDUCTIONS = {
    *("sum", "nansum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "all", "any", "var", "std"),
    *("var_mean", "std_mean", "norm", "linalg_vector_norm", "logsumexp", "dot"),
}
SPARSE_GRADIENTS = {"embedding_dense_backward": "grad_output", "nll_loss_backward": "target"}
"""These fill their result with zeros, and then write as much of it as this argument says."""
COPIES = ("_to_copy", "copy", "clone")


def kernels_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, *, tf32: bool = False) -> list[Kernel]:
    """Empty for a view or an allocation. `tf32` says that matrix work on fp32 tensors runs in TF32."""
    operator = describe(op)
    results = operator.written(args, kwargs) or plain_tensors((out,))
    if operator.is_view or not operator.writes_values or not any(each.numel() for each in results):
        return []
    name = operator.name.partition("::")[2].rstrip("_")
    named = dict(zip((each.name for each in dispatch.schema_of(op).arguments), args, strict=False)) | kwargs

    def math_format(tensor: Tensor) -> str:
        dtype = short_name(tensor.dtype)
        return "tf32" if tf32 and dtype == "fp32" else dtype if dtype in ITEM_BYTES else "fp32"

    if name in PRODUCTS:
        left, right = PRODUCTS[name]
        return _product(named[left], named[right], math_format)
    if name in ("matmul", "matmul_backward") and min(named["self"].dim(), named["other"].dim()) > 1:
        return _whole_matmul(named, math_format)
    if name in ("_grouped_mm", "_scaled_grouped_mm"):
        return [_grouped(named, math_format)]
    if name in ("convolution", "_convolution", "convolution_backward"):
        return _convolution(named, named.get("grad_output", results[0]), math_format)
    forward_name = name.removesuffix("_v3").removesuffix("_backward").removesuffix("_grad")
    if forward_name in ATTENTIONS and named["query"].dim() == 4:
        return [_attention(named, ATTENTIONS[forward_name], backward="_backward" in name or "_grad" in name)]
    if name in SPARSE_GRADIENTS:
        source, dtype = named[SPARSE_GRADIENTS[name]], short_name(results[0].dtype)
        zeros = MemoryBound("fill", size(results[0]), results[0].numel(), "zero", dtype)
        return [zeros, MemoryBound("scatter", 2 * size(source), source.numel(), name, dtype)]
    return [_memory_bound(name, operator, named, results)]


def _layout(*matrices: Tensor) -> str:
    return "".join("n" if each.stride(-1) == 1 and each.stride(-2) >= each.size(-1) else "t" for each in matrices)


def _product(left: Tensor, right: Tensor, math_format: Callable[[Tensor], str]) -> list[Kernel]:
    m, k = left.shape[-2:]
    if right.dim() == 1:
        return [Matmul(1, m, k, math_format(left))]
    product = Matmul(m, right.size(-1), k, math_format(left), math.prod(left.shape[:-2]), _layout(left, right))
    # A BLAS library takes only matrices with dense rows or columns.
    copied = [each for each in (left, right) if 1 not in each.stride()[-2:] and 1 not in each.shape[-2:]]
    return [*(MemoryBound("strided", size(each) + each.nbytes, each.numel(), "clone") for each in copied), product]


def _whole_matmul(named: Arguments, math_format: Callable[[Tensor], str]) -> list[Kernel]:
    """torch_npu does not take `matmul` apart."""
    left, right = named["self"], named["other"]
    (m, k), n, dtype = left.shape[-2:], right.size(-1), math_format(left)
    batch = math.prod(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    m, batch = (m * batch, 1) if right.dim() == 2 else (m, batch)
    if "mask" not in named:
        return [Matmul(m, n, k, dtype, batch, _layout(left, right))]
    gradients = Matmul(m, k, n, dtype, batch, _layout(left, right.mT)), Matmul(k, n, m, dtype, batch, "tn")
    return [kernel for kernel, is_wanted in zip(gradients, named["mask"], strict=True) if is_wanted]


def _grouped(named: Arguments, math_format: Callable[[Tensor], str]) -> GroupedMatmul:
    left, right, offsets = named["self"], named["mat2"], named.get("offs")
    groups = left.size(0) if offsets is None else offsets.numel()
    sizes = {"m": left.size(-2), "n": right.size(-1), "k": left.size(-1)}
    if split := {(2, 3): "m", (3, 2): "n", (2, 2): "k"}.get((left.dim(), right.dim())):
        # With fewer rows than groups, most groups are empty, and their weights stay unread.
        groups = min(groups, sizes[split])
        sizes[split] = math.ceil(sizes[split] / groups)
    return GroupedMatmul(groups, sizes["m"], sizes["n"], sizes["k"], math_format(left), _layout(left, right))


def _convolution(named: Arguments, output: Tensor, math_format: Callable[[Tensor], str]) -> list[Kernel]:
    image, weight = named["input"], named["weight"]
    channels_last = image.size(1) > 1 and image.stride(1) == 1
    # A transposed convolution is the input's gradient of the plain one from its output to its input.
    source, target = (output, image) if named["transposed"] else (image, output)
    sizes = (tuple(source.shape[2:]), tuple(target.shape[2:]), tuple(weight.shape[2:]))

    def one(direction: Any) -> Convolution:
        shape = (source.size(0), source.size(1), target.size(1), *sizes)
        return Convolution(*shape, named["groups"], math_format(image), direction, channels_last)

    first, second = ("input_grad", "forward") if named["transposed"] else ("forward", "input_grad")
    dtype, elements = short_name(output.dtype), output.numel()
    if "output_mask" not in named:
        bias = MemoryBound("strided", 2 * output.nbytes, elements, "add", dtype)
        return [one(first), *[bias] * (named["bias"] is not None)]
    bias = MemoryBound("column_reduction", output.nbytes, elements, "sum", dtype, elements // output.size(1))
    every: list[Kernel] = [one(second), one("weight_grad"), bias]
    return [kernel for kernel, is_wanted in zip(every, named["output_mask"], strict=True) if is_wanted]


def _attention(named: Arguments, kernel: str, *, backward: bool) -> Attention:
    query, key = named["query"], named["key"]
    heads, length = (2, 1) if named.get("input_layout") == "BSND" else (1, 2)
    causal = bool(named.get("is_causal") or named.get("sparse_mode") in (2, 3))
    # Whatever operator stands in for it on meta, the chip would make its own choice.
    kernel = "default" if query.is_meta and query.itemsize < 4 else kernel
    masks = [named.get(name) for name in ("attn_bias", "attn_mask", "atten_mask")]
    return Attention(
        query.size(0),
        query.size(heads),
        key.size(heads),
        query.size(length),
        key.size(length),
        query.size(3),
        short_name(query.dtype),
        causal,
        masked=not causal and any(mask is not None for mask in masks),
        dropout=bool(named.get("dropout_p")) or named.get("keep_prob", 1) < 1,
        backward=backward,
        kernel=kernel,
    )


def _memory_bound(name: str, operator: Operator, named: Arguments, results: list[Tensor]) -> MemoryBound:
    inputs = plain_tensors([value for key, value in named.items() if key != "out"]) if operator.reads_values else []
    written, dtype = sum(map(size, results)), short_name(results[0].dtype)
    kind = next((kind for kind, starts in CLASSES.items() if name.startswith(starts)), None)
    if operator.name in GATHERS and kind is None:
        moved = 2 * written + sum(map(size, inputs[1:]))
        return MemoryBound("index", moved, max(each.numel() for each in (*results, *inputs[1:])), name, dtype)
    if operator.name in SCATTERS and kind == "scatter":
        return MemoryBound(kind, 2 * sum(map(size, inputs[1:])), max(each.numel() for each in inputs[1:]), name, dtype)
    if name.startswith("_fused_adam"):
        written -= sum(map(size, named["grads"]))
    inputs = [] if kind == "fill" else inputs[1:] if operator.name in OVERWRITES else inputs
    moved, largest = written + sum(map(size, inputs)), max((*inputs, *results), key=Tensor.numel)
    elements, row = largest.numel(), 0
    if kind == "optimizer":
        elements = sum(each.numel() for each in plain_tensors([named["self"]]))
    elif kind in ("softmax", "sort") and largest.dim():
        row = largest.shape[int(named.get("dim", -1))]
    elif kind in ("norm", "norm_backward") and "normalized_shape" in named:
        row = math.prod(named["normalized_shape"])
    elif kind in ("norm", "norm_backward", "pool") and largest.dim() > 2:
        row = elements // largest.size(1) * ("batch_norm" in name)
        name += " channels last" * (largest.stride(1) == 1)
    elif name in ("cat", "stack") and not all(each.is_contiguous() for each in inputs):
        kind = "strided"
    elif name in REDUCTIONS and "other" not in named:
        row = elements // results[0].numel()
        kind = "reduction" if _reduces_rows(largest, named.get("dim")) else "column_reduction"
    return MemoryBound(kind or _elementwise_class(name, inputs, results[0]), moved, elements, name, dtype, row)


def _reduces_rows(tensor: Tensor, dims: int | Iterable[int] | None) -> bool:
    dims = [dims] if isinstance(dims, int) else dims
    return not dims or not tensor.dim() or _dense_dim(tensor) in {None, *(dim % tensor.dim() for dim in dims)}


def _dense_dim(tensor: Tensor) -> int | None:
    return next((dim for dim in range(tensor.dim()) if tensor.stride(dim) == 1 and tensor.size(dim) > 1), None)


def _elementwise_class(name: str, inputs: list[Tensor], result: Tensor) -> MemoryClass:
    # A number on the host is passed by value.
    inputs = [each for each in inputs if each.dim() or each.device == result.device]
    whole = [each for each in inputs if each.shape == result.shape]
    if any(_dense_dim(each) not in (None, _dense_dim(result)) for each in whole):
        return "transpose"
    if len(whole) < len(inputs) or any(_steps(each) != _steps(result) for each in whole) or _has_gaps(result):
        return "strided"
    if len({each.dtype for each in (*inputs, result) if each.dtype != torch.bool or name in COPIES}) > 1:
        return "cast"
    return "copy" if name in COPIES else "pointwise"


def _steps(tensor: Tensor) -> list[int]:
    return [stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if length > 1]


def _has_gaps(tensor: Tensor) -> bool:
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach >= tensor.numel()
