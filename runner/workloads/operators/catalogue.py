"""The operators that we ship."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

from runner.workloads.operators import inputs
from runner.workloads.operators.declaration import (
    BINARY_SHAPES,
    FAMILIES,
    FLOATS,
    INTEGERS,
    ROW_SHAPES,
    Inputs,
    Operator,
    Shapes,
    one_tensor,
)
from runner.workloads.operators.inputs import EPSILON, alike, listed, reduced, reduced_dim

TORCH = "torch:"
FUNCTIONAL = "torch.nn.functional:"
ATEN = "torch:ops.aten."
OURS = "runner.workloads.operators.references:"

NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, "bool")

MATRICES = replace(ROW_SHAPES, keys=("GenericBenchmarkExcluse1D",))
VECTORS = Shapes([(4096,), (2**20,)], [(2**24,)], [(1023,)], "M")
MATRIX_SIDES = replace(ROW_SHAPES, keys=("MvAndOuterBenchmark",))
CHANNELS = Shapes(
    [(4, 16, 8, 8), (16, 32, 32, 32)], [(32, 256, 56, 56)], [(16, 16, 1023)], "N, C, *", ("NormBenchmark",)
)
CONV_1D = Shapes(
    [(2, 8, 64, 8, 3, 1, 1, 1), (4, 32, 512, 32, 5, 2, 2, 1)],
    [(32, 256, 4096, 256, 3, 1, 1, 1)],
    [(2, 64, 1023, 64, 4, 1, 3, 64)],
    "N, C, L, C_out, K, stride, padding, groups",
    ("Conv1DBenchmark",),
)
CONV_3D = Shapes(
    [(1, 4, 8, 8, 8, 4, 3, 3, 3, 1, 1, 1), (2, 16, 12, 12, 12, 16, 3, 3, 3, 1, 1, 1)],
    [(8, 64, 32, 32, 32, 64, 3, 3, 3, 1, 1, 1)],
    [(1, 3, 8, 32, 32, 16, 2, 4, 4, 2, 0, 1)],
    "N, C_in, D, H, W, C_out, K_d, K_h, K_w, stride, padding, groups",
    ("Conv3DBenchmark",),
)
TABLES = replace(ROW_SHAPES, desc="rows, width, (tokens)", keys=("EmbeddingBenchmark",))
INDEXED = Shapes(
    [((64, 64), ((16,),)), ((1024, 1024), ((4096,), (4096,)))],
    [((32768, 1024), ((8, 2048),))],
    [((64, 64, 64), ((2, 8), (2, 8)))],
    "input, indices",
)
WRITTEN = Shapes(
    [((64, 64), ((16,),), (16, 64)), ((1024, 1024), ((4096,), (4096,)), (4096,))],
    [((32768, 1024), ((8192,),), (8192, 1024))],
    [((64, 64, 64), ((2, 8), (2, 8)), (64,))],
    "input, indices, values",
    ("IndexPutAccTrueBenchmark",),
)
REPEATED = replace(BINARY_SHAPES, keys=("TensorRepeatBenchmark",))


def each(family: str, module: str, names: str, arguments: Inputs = one_tensor, **options: Any) -> list[Operator]:
    """Operators that are called alike, each named as its reference is."""
    return [Operator(name, module + name, arguments, family, **options) for name in names.split()]


def binary(module: str, names: str, arguments: Inputs | None = None, **options: Any) -> list[Operator]:
    return each("pointwise", module, names, arguments or alike(2), shapes=BINARY_SHAPES, **options)


def attention(name: str, **form: Any) -> Operator:
    return Operator(name, FUNCTIONAL + "scaled_dot_product_attention", inputs.attention(**form), "attention")


POINTWISE = [
    *each("pointwise", TORCH, "cos cosh erf exp sigmoid sin tanh"),
    *each("pointwise", TORCH, "abs neg", dtypes=(*NUMBERS, "complex64")),
    *each("pointwise", TORCH, "log log10 reciprocal rsqrt sqrt", inputs.positive),
    *each("pointwise", TORCH, "bitwise_not", dtypes=BITS),
    *each("pointwise", TORCH, "clamp", alike(1, -0.5, 0.5)),
    *each("pointwise", TORCH, "fill_", alike(1, 3)),
    *each("pointwise", TORCH, "tril triu", shapes=MATRICES),
    *each("pointwise", FUNCTIONAL, "elu gelu leaky_relu relu silu softplus"),
    *each("pointwise", FUNCTIONAL, "glu", shapes=Shapes([(64, 64), (1024, 1024)], [(4096, 8192)], [(1000, 1022)])),
    *binary(TORCH, "add mul sub", dtypes=(*FLOATS, "complex64")),
    *binary(TORCH, "eq", inputs.half_equal, dtypes=NUMBERS),
    *binary(TORCH, "lt maximum minimum", dtypes=NUMBERS),
    *binary(TORCH, "bitwise_and bitwise_or bitwise_xor", dtypes=BITS),
    *binary(TORCH, "div", inputs.over_positive),
    *binary(TORCH, "remainder", inputs.over_positive, dtypes=INTEGERS),
    *binary(TORCH, "pow", lambda make, shape: (make.positive(shape), make(shape))),
    *binary(TORCH, "addcmul lerp", alike(3)),
    *binary(TORCH, "where", lambda make, shape: (make.mask(shape), make(shape), make(shape))),
    *binary(OURS, "gelu_and_mul silu_and_mul"),
    *binary(ATEN, "gelu_backward sigmoid_backward silu_backward tanh_backward"),
    *each("pointwise", OURS, "rotary_embedding", inputs.rotary, shapes=FAMILIES["attention"].shapes),
]
REDUCTION = [
    *each("reduction", TORCH, "amax amin argmax argmin logsumexp mean std sum var", reduced),
    *each("reduction", TORCH, "cumsum", reduced, dtypes=NUMBERS),
    *each("reduction", TORCH, "log_softmax softmax", reduced),
    *each("reduction", TORCH, "prod", lambda make, shape: (make.positive(shape, 0.01), reduced_dim(shape))),
    Operator("all_dim", TORCH + "all", inputs.rarely(False), "reduction", dtypes=["bool"]),
    Operator("any_dim", TORCH + "any", inputs.rarely(True), "reduction", dtypes=["bool"]),
    *each("reduction", "torch.linalg:", "vector_norm", lambda make, shape: (make(shape), 2, reduced_dim(shape))),
    *each("reduction", TORCH, "sort", alike(1, {"dim": -1, "stable": True}), shapes=ROW_SHAPES),
    *each("reduction", TORCH, "topk", alike(1, 8), shapes=ROW_SHAPES, checked=itemgetter(0)),
    *each("reduction", FUNCTIONAL, "cross_entropy", inputs.classified, shapes=ROW_SHAPES),
    *each("reduction", FUNCTIONAL, "huber_loss mse_loss smooth_l1_loss", alike(2), shapes=ROW_SHAPES),
    Operator(
        "softmax_backward",
        ATEN + "_softmax_backward_data",
        lambda make, shape: (make(shape), make.positive(shape), reduced_dim(shape), make.dtype),
        "reduction",
    ),
]
NORMALISATION = [
    *each(
        "normalisation",
        FUNCTIONAL,
        "layer_norm",
        inputs.layer_norm,
        shapes=replace(ROW_SHAPES, keys=("NormBenchmark",)),
    ),
    *each("normalisation", FUNCTIONAL, "rms_norm", inputs.rms_norm, shapes=MATRICES),
    *each("normalisation", FUNCTIONAL, "normalize", alike(1, 2.0, -1, EPSILON), shapes=MATRICES),
    *each("normalisation", FUNCTIONAL, "group_norm", inputs.group_norm, shapes=CHANNELS),
    *each("normalisation", FUNCTIONAL, "batch_norm instance_norm", inputs.per_channel_norm, shapes=CHANNELS),
    *each(
        "normalisation",
        OURS,
        "fused_add_rms_norm",
        lambda make, shape: (make(shape), *inputs.rms_norm(make, shape)),
        shapes=MATRICES,
    ),
]
BLAS = [
    *each("blas", TORCH, "mm", inputs.matmul()),
    *each("blas", TORCH, "addmm", inputs.matmul(added=True)),
    *each("blas", TORCH, "bmm", inputs.matmul(batched=True)),
    *each("blas", TORCH, "baddbmm", inputs.matmul(batched=True, added=True)),
    *each("blas", FUNCTIONAL, "linear", inputs.linear),
    *each("blas", TORCH, "mv", inputs.matrix_and_vector, shapes=MATRIX_SIDES),
    *each("blas", TORCH, "outer", inputs.two_vectors, shapes=MATRIX_SIDES),
    *each("blas", TORCH, "dot", alike(2), shapes=VECTORS),
    *each("blas", TORCH, "vdot", alike(2), shapes=VECTORS, dtypes=(*FLOATS, "complex64")),
]
CONVOLUTION = [
    *each("convolution", FUNCTIONAL, "conv1d", inputs.convolution(1), shapes=CONV_1D),
    *each("convolution", FUNCTIONAL, "conv2d", inputs.convolution(2)),
    *each("convolution", FUNCTIONAL, "conv3d", inputs.convolution(3), shapes=CONV_3D),
    *each("convolution", FUNCTIONAL, "conv_transpose1d", inputs.convolution(1, transposed=True), shapes=CONV_1D),
    *each("convolution", FUNCTIONAL, "conv_transpose2d", inputs.convolution(2, transposed=True)),
]
ATTENTION = [
    attention("scaled_dot_product_attention"),
    attention("causal_attention", causal=True),
    attention("grouped_query_attention", causal=True, heads_a_group=4),
    attention("decode_attention", decode=True),
    attention("masked_attention", masked=True),
]
INDEXING = [
    *each("indexing", FUNCTIONAL, "embedding", inputs.embedding, shapes=TABLES),
    *each("indexing", TORCH, "gather", lambda make, shape: (make(shape), -1, make.indices(shape, shape[-1]))),
    *each("indexing", TORCH, "scatter scatter_add", inputs.scattered),
    *each("indexing", TORCH, "index_select", lambda make, shape: (make(shape), 0, make.indices(shape[:1], shape[0]))),
    *each(
        "indexing",
        TORCH,
        "index_add",
        lambda make, shape: (make(shape), 0, make.indices(shape[:1], shape[0]), make(shape)),
    ),
    *each("indexing", TORCH, "masked_fill", lambda make, shape: (make(shape), make.mask(shape), 1)),
    *each("indexing", TORCH, "flip", alike(1, [-1])),
    *each("indexing", TORCH, "roll", alike(1, 1, -1)),
    *each("indexing", ATEN, "index", inputs.index, shapes=INDEXED),
    *each("indexing", TORCH, "index_put", inputs.index_put, shapes=WRITTEN),
]
CONCATENATION = [
    *each("concatenation", TORCH, "cat stack", listed(3, 0)),
    *each("concatenation", TORCH, "hstack vstack", listed(3)),
    *each("concatenation", TORCH, "tile", alike(1, [2]), shapes=REPEATED),
    *each("concatenation", TORCH, "repeat_interleave", alike(1, 2, 0), shapes=REPEATED),
    *each("concatenation", FUNCTIONAL, "pad", alike(1, [1, 1])),
]

BUILT_IN = [*POINTWISE, *REDUCTION, *NORMALISATION, *BLAS, *CONVOLUTION, *ATTENTION, *INDEXING, *CONCATENATION]
