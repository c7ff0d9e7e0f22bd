"""Our formulas against torch_npu's, its schemas and its meta kernels. docs/ascend.md lists the differences."""

import inspect
import random
import re
from fnmatch import fnmatch
from itertools import accumulate

import pytest
import torch
import torch_npu
from torch_npu.profiler import _flops_formulas as theirs
from torch_npu.profiler._flops_registry import get_npu_flop_targets

from runner.flops.formulas.ascend import FORMULAS, NO_MATRIX_WORK
from runner.formats import RUNNABLE
from runner.optimize.quantise import convert
from runner.stages.flops import count
from tests.ascend.test_attention_formulas import COMPRESSED, HEADS, KV_HEADS, LAYOUTS, PER_PAIR, tensors

SCHEMAS = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("npu::")]


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ours(name, *args, **kwargs):
    work = FORMULAS[f"npu::{name}"](*args, **kwargs)
    return getattr(work, "flops", work)


def both(name, *args, **kwargs):
    return ours(name, *args, **kwargs), getattr(theirs, f"{name}_flops")(*args, **kwargs)


@pytest.fixture(params=range(8))
def sizes(request):
    generator = random.Random(request.param)
    return [generator.randint(2, 40) for _ in range(4)]


def test_every_formula_fits_an_operator_of_torch_npu():
    assert FORMULAS.keys() <= {schema.name for schema in SCHEMAS}
    for schema in SCHEMAS:
        if schema.name in FORMULAS and schema.overload_name != "out":
            keywords = {argument.name: None for argument in schema.arguments if argument.kwarg_only}
            positions = [None] * (len(schema.arguments) - len(keywords))
            inspect.signature(FORMULAS[schema.name]).bind(*positions, **keywords)


def test_we_cover_every_operator_that_torch_npu_counts():
    targets = [target for target in get_npu_flop_targets().values() if target.startswith("torch_npu:")]
    assert len(targets) == 10
    assert {target.replace("torch_npu:", "npu::") for target in targets} <= FORMULAS.keys()


def test_no_matrix_operator_is_taken_for_free():
    free = {schema.name for schema in SCHEMAS if any(fnmatch(schema.name, pattern) for pattern in NO_MATRIX_WORK)}
    assert {"npu::npu_rms_norm", "npu::npu_swiglu_backward", "npu::npu_rotary_mul", "npu::_npu_dtype_cast"} <= free
    suspects = filter(re.compile("matmul|_mm|gmm|bmm|attention|conv[123o]|linear|lstm|gru|ffn").search, free)
    assert all(name.endswith(("_get_max_workspace", "_infer_output")) for name in suspects)


def test_plain_products_agree(sizes):
    batch, m, k, n = sizes
    left, right = empty(batch, m, k), empty(k, n)
    calls = [
        (torch.mm, theirs.mm_flops, (left[0], right)),
        (torch.bmm, theirs.bmm_flops, (left, empty(batch, k, n))),
        (torch.addmm, theirs.addmm_flops, (empty(n), left[0], right)),
        (torch.matmul, theirs.matmul_flops, (left, right)),
        (torch.matmul, theirs.matmul_flops, (empty(k), right)),
        (torch.nn.functional.linear, theirs.linear_flops, (left, empty(n, k))),
    ]
    for function, formula, args in calls:
        assert count(lambda function=function, args=args: function(*args)).model == formula(*args)


def test_fused_products_agree(sizes):
    groups, m, k, n = sizes
    left, right, stack, rows = empty(m, k), empty(k, n), empty(groups, k, n), empty(groups * m, k)
    totals = torch.arange(1, groups + 1) * m
    exchange = ("group", 2, [groups * m], [groups * m])
    pairs = [
        both("npu_all_gather_base_mm", left, right, "group", groups),
        both("npu_transpose_batchmatmul", empty(m, groups, k), stack.mT, perm_x1=[1, 0, 2], perm_x2=[0, 2, 1]),
        both("npu_grouped_matmul", [left] * groups, [right] * groups),
        both("npu_grouped_matmul", [rows], [right] * groups, group_list=totals),
        both("npu_grouped_matmul", [rows], [stack], group_list=totals),
        both("npu_grouped_matmul", [rows], [stack], group_list=torch.full([groups], m), group_list_type=1),
        both("npu_quant_matmul_gelu", empty(groups * m, k, dtype=torch.int8), right.to(torch.int8), None, None),
        both("npu_alltoallv_gmm", rows, stack.mT, *exchange, trans_gmm_weight=True),
        both("npu_gmm_alltoallv", rows, stack, *exchange),
    ]
    assert set(pairs) == {(2 * groups * m * k * n,) * 2}
    assert len(set(both("npu_gmm_alltoallv", rows, stack, *exchange, mm_x=left, mm_weight=right))) == 1
    swiglu = "npu_grouped_matmul_swiglu_quant_v2"
    assert ours(swiglu, rows, [stack], None, None, totals) == getattr(theirs, f"{swiglu}_flops")(
        rows, stack, *[None] * 3
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_without_a_mask_agrees(layout, sizes):
    inputs = tensors(layout, *sizes[:3])
    assert len(set(both("npu_fusion_attention", *inputs, HEADS, layout))) == 1
    options = {"input_layout": layout, "num_heads": HEADS, "num_key_value_heads": KV_HEADS}
    assert len(set(both("npu_fused_infer_attention_score", *inputs, **options))) == 1


@pytest.mark.parametrize("mode", [2, 3])
def test_causal_attention_differs_by_half_the_diagonal(mode, sizes):
    batch, queries, keys, _ = sizes
    inputs = tensors("BNSD", batch, queries, keys)
    we, they = both("npu_fusion_attention", *inputs, HEADS, "BNSD", atten_mask=COMPRESSED, sparse_mode=mode)
    assert we - they == PER_PAIR * batch * min(queries, keys) / 2


def test_packed_attention_agrees_unless_it_is_causal(sizes):
    totals = list(accumulate(sizes))
    arguments = (*tensors("TND", 1, totals[-1], totals[-1]), HEADS, "TND")
    options = {"actual_seq_qlen": totals, "actual_seq_kvlen": totals}
    square = PER_PAIR * sum(size**2 for size in sizes)
    assert both("npu_fusion_attention", *arguments, **options) == (square, square)
    causal = PER_PAIR * sum(size * (size + 1) // 2 for size in sizes)
    assert both("npu_fusion_attention", *arguments, atten_mask=COMPRESSED, sparse_mode=3, **options) == (causal, square)


def test_block_sparse_attention_agrees(sizes):
    batch, queries, keys, seed = sizes
    blocks = (batch, HEADS, -(-queries // 8), -(-keys // 4))
    mask = torch.randint(2, blocks, generator=torch.Generator().manual_seed(seed), dtype=torch.int8)
    inputs, layouts = tensors("BNSD", batch, queries, keys), {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}
    we, they = both("npu_block_sparse_attention", *inputs, mask, [8, 4], **layouts)
    assert we == they
    rest = (None, None, mask, [8, 4], None, None, "BNSD", "BNSD", KV_HEADS, 1.0)
    assert ours("npu_block_sparse_attention_backward", inputs[0], *inputs, *rest) == 2 * they


def test_rows_that_no_expert_gets_do_not_count():
    rows, stack = empty(10, 4), empty(2, 4, 6)
    assert both("npu_grouped_matmul", [rows], [stack], group_list=torch.tensor([3, 7])) == (2 * 7 * 24, 2 * 10 * 24)
    assert both("npu_alltoallv_gmm", rows, stack, "group", 2, [5, 5], [8, 9]) == (2 * 17 * 24, 2 * 10 * 24)


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        (empty(64, 32, dtype=torch.int8), {}),
        (empty(64, 4, dtype=torch.int32), {}),
        (empty(32, 8, dtype=torch.int32).T, {}),
        (empty(64, 16, dtype=torch.uint8), {"weight_dtype": torch_npu.int4}),
    ],
)
def test_packed_weights_count_as_the_numbers_that_they_hold(weight, options):
    def step():
        assert torch_npu.npu_weight_quant_batchmatmul(empty(5, 64), weight, empty(32), **options).shape == (5, 32)

    assert count(step).model == 2 * 5 * 64 * 32


def test_the_other_products_against_the_same_work_in_plain_torch():
    def plain(function, *args, **kwargs):
        return count(lambda: function(*args, **kwargs)).model

    functional, image, taps = torch.nn.functional, empty(2, 6, 11, 9), empty(6, 3, 3, 2)
    forward = plain(functional.conv2d, image, taps, None, (2, 1), (1, 0), (1, 2), 2)
    gradient = functional.conv2d(image, taps, None, (2, 1), (1, 0), (1, 2), 2)
    assert ours("npu_conv2d", image, taps, None, (2, 1), (1, 0), (1, 2), 2) == forward
    assert ours("npu_conv2d_backward", image, gradient, taps, [True, True, True]) == 2 * forward
    transposed = plain(functional.conv_transpose2d, image, taps)
    assert ours("npu_conv_transpose2d", image, taps, None) == transposed
    assert ours("npu_conv_transpose2d_backward", image, None, taps, [False, True, True]) == transposed
    tokens, up, down = empty(12, 8), empty(3, 8, 20), empty(3, 10, 8)
    assert ours("npu_ffn", tokens, up, down, "swiglu") == 2 * 12 * (8 * 20 + 10 * 8)
    assert ours("npu_linear_backward", None, tokens, empty(5, 8)) == 2 * plain(functional.linear, tokens, empty(5, 8))
    assert ours("npu_all_to_all_matmul", tokens, empty(32, 5), "group", 4) == plain(
        torch.mm, empty(3, 32), empty(32, 5)
    )
    assert ours("npu_grouped_matmul_add_", empty(2, 8, 5), tokens, empty(12, 5)) == plain(
        torch.mm, tokens.T, empty(12, 5)
    )


LAUNCHED = {
    "w8": ["WeightQuantBatchMatmul"],
    "w4": ["WeightQuantBatchMatmul"],
    "w8a8": ["DynamicQuant", "QuantMatmul"],
}


@pytest.mark.parametrize("name", LAUNCHED)
def test_a_quantised_layer_runs_on_the_chips_own_operators(npu, calls, name):
    layer = torch.nn.Linear(256, 64, bias=False, device="npu", dtype=torch.bfloat16)
    x = torch.ones(2, 3, 256, device="npu", dtype=torch.bfloat16)
    with npu.watch_fallbacks() as fallbacks:
        convert(layer, "weight", RUNNABLE[name].for_rows(256))
        before = len(calls("kernel"))
        y = layer(x)
    launched = [kernel for kernel, _ in calls("kernel")[before:]]
    assert (y.shape, y.dtype, fallbacks) == ((2, 3, 64), torch.bfloat16, [])
    assert len(launched) == len(LAUNCHED[name]) and all(map(str.__contains__, launched, LAUNCHED[name]))
    assert count(lambda: layer(x)).by_dtype == {"int8" if name == "w8a8" else "bf16": 2 * 6 * 256 * 64}
