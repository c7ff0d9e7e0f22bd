"""Walks torch's operators, so that one which a new torch adds cannot go unnoticed."""

import re
from fnmatch import fnmatch

import torch

from runner.flops.catalog import NAMED, POSITIONAL, formula_of
from runner.flops.operators import describe

NAMESPACES = ("aten", "quantized", "_quantized", "onednn", "mkldnn", "mkl", "sparse")
# These do matrix work that has no formula here, and a call to one is listed in `uncounted`.
LISTED_WHEN_CALLED = """
    aten::*linalg_* aten::*cholesky* aten::geqrf aten::ormqr aten::lu_unpack aten::triangular_solve aten::_spsolve
    aten::_compute_linear_combination aten::_sparse_mm_reduce_impl* aten::_sparse_semi_structured_*
    aten::_cslt_sparse_mm* sparse::qlinear* _quantized::*wrapped_* mkldnn::_get_* mkldnn::_nbytes mkldnn::data_ptr
"""
SOUNDS_LIKE_MATRIX_WORK = re.compile(r"mm(_|$)|mv(_|$)|dot|matmul|(?<![a-z])linear|conv(?!ert)|attention|rnn|lstm|gru")
# Steps of a layer whose products are operators of their own, and the packing of weights.
ONLY_SOUND_SO = re.compile(r"prepack|unpack|reorder|_thnn_fused_|_flatten_weight|upsample_linear")


def operators():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace in NAMESPACES:
            yield describe(getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default"))


def test_each_operator_is_counted_or_free_or_known_to_be_listed():
    unknown = {
        each.name
        for each in operators()
        if not (each.is_composite or each.is_matrix_free or formula_of(each.op))
        and not any(fnmatch(each.name, pattern) for pattern in LISTED_WHEN_CALLED.split())
    }
    assert not unknown, f"Give these a formula, or put them in matrix_free.py: {sorted(unknown)}"


def test_nothing_that_sounds_like_matrix_work_is_taken_as_free():
    free = {each.name for each in operators() if each.is_matrix_free and not (each.is_composite or formula_of(each.op))}
    assert len(free) > 500
    assert not {name for name in free if SOUNDS_LIKE_MATRIX_WORK.search(name) and not ONLY_SOUND_SO.search(name)}


def test_each_formula_is_for_an_operator_that_exists():
    existing = {each.name for each in operators()}
    newer_than_the_oldest_torch = {"aten::_foreach_mm", "aten::_flash_attention_forward_no_dropout_inplace"}
    ours = {name for name in (*POSITIONAL, *NAMED) if name.startswith("aten::")}
    assert not ours - existing - newer_than_the_oldest_torch
