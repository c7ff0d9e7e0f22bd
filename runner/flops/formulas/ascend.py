"""Formulas for torch_npu's own operators, from their shapes. This module does not import torch_npu."""

import sys
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from runner.dtypes import short_name
from runner.flops.formulas.ascend_attention import ATTENTION_FORMULAS
from runner.flops.formulas.convolutions import convolution, transposed_convolution
from runner.flops.formulas.matmuls import matmul
from runner.flops.values import values_of
from runner.flops.work import Formula, Work

# Formats that torch lacks. A tensor of bytes holds them, and a keyword of the call names them.
DECLARED_FORMATS = {"int4": "int4", "float4_e2m1fn_x2": "fp4", "float4_e1m2fn_x2": "fp4", "hifloat8": "fp8"}
RUNNING_TOTALS, GROUP_AND_COUNT = 0, 2
SPLIT_ALONG_K = 2
UNKNOWN_GROUPS = "The group sizes of an NPU grouped matmul are unknown, so every row counts."

Groups = Tensor | Sequence[int] | None


def _format(tensor: Tensor, options: dict[str, Any], *keywords: str) -> str:
    declared = next((options[keyword] for keyword in keywords if options.get(keyword) is not None), None)
    for name, short in DECLARED_FORMATS.items() if declared is not None else ():
        if getattr(sys.modules.get("torch_npu"), name, None) == declared:
            return short
    return "int4" if tensor.dtype == torch.int32 else DECLARED_FORMATS.get(own := short_name(tensor.dtype), own)


def _work(rows: int, left: Tensor, weight: Tensor, options: dict[str, Any], *, matrices: int = 1) -> Work:
    """`rows` rows, each times one of the weight's matrices. Counting its numbers makes its layout beside the point."""
    is_packed = _format(weight, options, "x2_dtype", "weight_dtype", "w_dtype") in ("int4", "fp4")
    is_packed |= weight.dtype == torch.float32 != left.dtype
    numbers = weight.numel() // matrices * (2 * weight.element_size() if is_packed else 1)
    return Work(2 * rows * numbers, dtype=_format(left, options, "x1_dtype", "x_dtype"))


def _rows(tensor: Tensor) -> int:
    return prod(tensor.shape[:-1])


def product(left: Tensor, right: Tensor, *_: Any, **options: Any) -> Work:
    rows = prod(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])) * left.shape[-2]
    if left.stride(-1) != 1 and _format(left, options, "x1_dtype") == "fp4":  # transposed, so packed along its rows
        rows *= 2
    return _work(rows, left, right, options, matrices=prod(right.shape[:-2]))


def weight_only_product(*args: Any) -> Work:
    return product(*args, weight_dtype=next(iter(args[9:]), None))


def before_quantised_all_to_all(*args: Any) -> Work:
    return product(*args, **dict(zip(("x1_dtype", "x2_dtype"), args[16:], strict=False)))


def after_all_gather(left: Tensor, right: Tensor, group: str, ranks: int, *_: Any, **options: Any) -> Work:
    return product(left, right, **options) * ranks


def after_all_to_all(left: Tensor, right: Tensor, group: str, ranks: int, *_: Any, **options: Any) -> Work:
    return _work(_rows(left) // ranks, left, right, options)


def permuted(left: Tensor, right: Tensor, *_: Any, perm_x2: Sequence[int] | None = None, **options: Any) -> Work:
    columns = right.shape[perm_x2[-1] if perm_x2 else -1]
    return Work(2 * left.numel() * columns, dtype=_format(left, options, "x1_dtype"))


def accumulating(total: Tensor, left: Tensor, *_: Any, **options: Any) -> Work:
    return Work(2 * left.numel() * total.shape[-1], dtype=_format(left, options, "x1_dtype"))


def _group_sizes(groups: Groups, kind: int | None) -> list[int] | None:
    known = values_of(groups) if isinstance(groups, Tensor) else groups
    if known is None:
        return None
    numbers: list[Any] = known.tolist() if isinstance(known, Tensor) else list(known)
    if kind == GROUP_AND_COUNT:
        return [count for _, count in numbers]
    return numbers if kind else [end - start for start, end in pairwise([0, *numbers])]


def _stacked(left: Tensor, weight: Tensor, groups: Groups, kind: int | None, options: dict[str, Any]) -> Work:
    """One weight tensor with a matrix for each group. Rows past the last group are padding."""
    sizes = _group_sizes(groups, kind)
    work = _work(_rows(left) if sizes is None else sum(sizes), left, weight, options, matrices=len(weight))
    return work + Work(0, dtype=work.dtype, note=UNKNOWN_GROUPS) if sizes is None and groups is not None else work


def grouped(lefts: Sequence[Tensor], weights: Sequence[Tensor], *, group_list: Groups = None, **options: Any) -> Work:
    kind = options.get("group_list_type", RUNNING_TOTALS)
    if len(lefts) == len(weights) == 1 and weights[0].ndim > 2:
        return _stacked(lefts[0], weights[0], group_list, kind, options)
    if len(weights) == 1 and weights[0].ndim > 2:
        parts = [_work(_rows(left), left, weights[0], options, matrices=len(weights[0])) for left in lefts]
    elif len(lefts) == len(weights):
        parts = [product(left, weight, **options) for left, weight in zip(lefts, weights, strict=True)]
    elif options.get("group_type") == SPLIT_ALONG_K:
        parts = [_work(_rows(lefts[0]), lefts[0], weight, options) for weight in weights]
    elif (sizes := _group_sizes(group_list, kind)) is not None:
        parts = [_work(rows, lefts[0], weight, options) for rows, weight in zip(sizes, weights, strict=True)]
    else:
        (_,) = {weight.shape for weight in weights}  # unlike weights need the sizes
        parts = [_work(_rows(lefts[0]), lefts[0], weights[0], options)]
    return sum(parts[1:], parts[0])


def grouped_swiglu(left: Tensor, weight: Tensor, groups: Tensor, *_: Any, **options: Any) -> Work:
    return _stacked(left, weight, groups, RUNNING_TOTALS, options)


def grouped_swiglu_v2(left: Tensor, weights: Sequence[Tensor], _: Any, __: Any, groups: Tensor, **options: Any) -> Work:
    return grouped([left], weights, group_list=groups, **options)


def grouped_routing(left: Tensor, weight: Tensor, groups: Tensor, **options: Any) -> Work:
    return _stacked(left, weight, groups, options.get("group_list_type", 1), options)


def _experts(rows: int, left: Tensor, weight: Tensor, options: dict[str, Any]) -> Work:
    routed = _work(rows, left, weight, options, matrices=len(weight))
    return routed if options.get("mm_x") is None else routed + product(options["mm_x"], options["mm_weight"])


def experts_then_exchange(left: Tensor, weight: Tensor, *_: Any, **options: Any) -> Work:
    return _experts(_rows(left), left, weight, options)


def exchange_then_experts(left: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Work:
    _, received = (argument for argument in rest if isinstance(argument, Sequence) and not isinstance(argument, str))
    return _experts(sum(received), left, weight, options)


def feed_forward(inputs: Tensor, first: Tensor, second: Tensor, *_: Any, **__: Any) -> Work:
    up, down = (_work(_rows(inputs), inputs, each, {}, matrices=prod(each.shape[:-2])) for each in (first, second))
    return up + down


def mla_prolog(tokens: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * _rows(tokens) * sum(weight.numel() for weight in rest[:4])


def linear_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, *_: Any) -> Work:
    return product(inputs, weight) * 2


def linear_loss_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, *_: Any, **__: Any) -> Work:
    return linear_backward(gradient, inputs, weight)


def convolution_backward(inputs: Tensor, gradient: Tensor, weight: Tensor, *rest: Any) -> int:
    # Each output meets the same taps as each input of a transposed convolution.
    return transposed_convolution(gradient, weight) * int(sum(rest[-1][:2]))


def transposed_convolution_backward(inputs: Tensor, gradient: Tensor, weight: Tensor, *rest: Any) -> int:
    return transposed_convolution(inputs, weight) * int(sum(rest[-1][:2]))


OPERATORS: dict[Formula, str] = {
    product: """linear fused_matmul quant_matmul quant_matmul_gelu quant_matmul_dequant quant_matmul_reduce_sum
        dual_level_quant_matmul fused_linear_online_max_sum mm_all_reduce_base
        mm_reduce_scatter_base quant_mm_reduce_scatter matmul_all_to_all""",
    weight_only_product: "weight_quant_batchmatmul",
    before_quantised_all_to_all: "quant_matmul_all_to_all",
    lambda left, right, *_: matmul(left, right): "bmmV2",
    lambda _, left, right, *__: matmul(left, right): "bmm_v2_mat1_backward bmm_v2_mat2_backward",
    linear_backward: "linear_backward",
    linear_loss_backward: "fused_linear_cross_entropy_loss_with_max_sum_backward",
    after_all_gather: "all_gather_base_mm all_gather_quant_mm",
    after_all_to_all: "all_to_all_matmul all_to_all_quant_matmul",
    permuted: "transpose_batchmatmul transpose_quant_batchmatmul",
    accumulating: """grouped_matmul_add grouped_matmul_add_ add_quant_matmul add_quant_matmul_ add_quant_gmm
        add_quant_gmm_""",
    grouped: "grouped_matmul",
    grouped_swiglu: "grouped_matmul_swiglu_quant",
    grouped_swiglu_v2: "grouped_matmul_swiglu_quant_v2",
    grouped_routing: "grouped_matmul_finalize_routing",
    experts_then_exchange: "gmm_alltoallv quant_gmm_alltoallv quant_grouped_matmul_dequant",
    exchange_then_experts: "alltoallv_gmm alltoallv_quant_gmm",
    feed_forward: "ffn",
    mla_prolog: "mla_prolog mla_prolog_v2 mla_prolog_v3 mla_prolog_v3_functional",
    convolution: "conv2d conv3d convolution",
    convolution_backward: "conv2d_backward conv3d_backward convolution_backward",
    transposed_convolution: "conv_transpose2d convolution_transpose",
    transposed_convolution_backward: """conv_transpose2d_backward conv_transpose3d_backward
        convolution_transpose_backward""",
}
FORMULAS: dict[str, Formula] = {
    **{f"npu::npu_{name}": formula for formula, names in OPERATORS.items() for name in names.split()},
    **{f"npu::{name}": formula for name, formula in ATTENTION_FORMULAS.items()},
}

# Any other operator of torch_npu is listed as uncounted.
NO_MATRIX_WORK = tuple(
    f"npu::{pattern}"
    for pattern in """
        *_cast* *empty_with* get_* *dropout* *rms_norm* *rmsnorm* npu_add_layer_norm* npu_layer_norm_eval
        npu_layernorm_grad npu_deep_norm* npu_group_norm* batch_norm_* npu_rotary_mul* npu_apply_rotary_pos_emb
        npu_interleave_rope npu_mrope *rope_quant_kvcache npu_swiglu* npu_clipped_swiglu npu_dequant_swiglu_quant
        npu_geglu* npu_gelu* *fast_gelu* npu_silu* npu_mish* *masked_softmax* npu_attn_softmax* npu_softmax_cross*
        npu_cross_entropy_loss* npu_fused_cross_entropy* npu_moe_* _npu_moe_* *scatter_update* npu_scatter*
        npu_gather_* npu_dynamic_* npu_quantize npu_anti_* npu_trans_quant_param npu_convert_weight* npu_top_k_top_p*
        *apply_adam* npu_transpose npu_confusion_transpose* npu_reshape npu_slice npu_pad npu_one_hot npu_broadcast
        npu_max* npu_min* npu_view_copy npu_stride_copy npu_prefetch copy_memory_ one_ repeat_interleave_*
        *_float_status *_get_max_workspace *_infer_output *_loss_backward kl_div_* _amp_* _npu_silent_check*
    """.split()  # noqa: SIM905
)
