"""How an operator is declared. Declaring and listing need no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.dtypes import TORCH_NAMES, short_name
from runner.errors import InputError, require_choice

if TYPE_CHECKING:
    from runner.workloads.operators.tensors import Tensors

Shape = Sequence[Any]
"""Sizes, or for a few operators lists of sizes."""
Inputs = Callable[["Tensors", Any], Sequence[Any]]
"""From a maker of tensors and a shape to the arguments. A dict at the end holds the keyword arguments."""
Function = Callable[..., Any] | str

TORCH_DTYPES = {
    **TORCH_NAMES,
    **{name: name for name in ("int8", "uint8", "int16", "int32", "int64", "bool", "complex64", "complex128")},
}
OTHER_SPELLINGS = {"cfloat": "complex64", "cdouble": "complex128", "short": "int16", "int": "int32", "long": "int64"}
HALVES = ("fp16", "bf16")
FLOATS = ("fp16", "fp32", "bf16")
INTEGERS = ("int16", "int32")


def dtype_name(typed: object) -> str:
    name = OTHER_SPELLINGS.get(short_name(typed), short_name(typed))
    if name in ("tf32", "amp_bf16"):
        raise InputError(f"{name} is a compute mode, not the dtype of a tensor. Use dtype={name}.")
    require_choice("operator dtype", name, TORCH_DTYPES)
    return name


@dataclass(frozen=True)
class Shapes:
    """Default shapes, and where a shape file may give others."""

    core: Sequence[Shape]
    """The smallest first."""
    large: Sequence[Shape] = ()
    """Core on an accelerator. On a CPU they would take minutes, so they are left out."""
    more: Sequence[Shape] = ()
    """Added at level comprehensive."""
    desc: str = "M, N"
    keys: Sequence[str] = ()
    """FlagGems' benchmark classes whose shapes have this form, the nearest first."""


@dataclass(frozen=True)
class Family:
    shapes: Shapes
    dtypes: Sequence[str] = FLOATS
    metrics: Sequence[str] = ("latency", "latency_base", "speedup", "gbps")
    more_metrics: Sequence[str] = ("peak_memory",)
    """Added at level comprehensive."""
    layouts: Sequence[str] = ("row_major",)
    """The first is core; the rest are added at level comprehensive, for operators that use `Tensors.matrix`."""


def _any_rank(*keys: str) -> Shapes:
    return Shapes(
        core=[(64, 64), (1024, 1024)],
        large=[(4096, 4096), (64, 512, 512)],
        more=[(2**20,), (1024, 2), (1024, 16), (1000, 1023), (64, 64, 256)],
        desc="(B), M, N",
        keys=(*keys, "Benchmark"),
    )


UNARY_SHAPES = _any_rank("UnaryPointwiseBenchmark")
BINARY_SHAPES = _any_rank("BinaryPointwiseBenchmark")
ROW_SHAPES = Shapes(
    core=[(64, 64), (1024, 1024)],
    large=[(4096, 4096), (1024, 32768)],
    more=[(1, 4096), (4096, 256), (1000, 1023)],
    keys=("GenericBenchmark2DOnly",),
)
MATRIX_METRICS = ("latency", "latency_base", "speedup", "tflops", "mfu")
MORE_MATRIX_METRICS = ("gbps", "peak_memory")

FAMILIES = {
    "pointwise": Family(UNARY_SHAPES),
    "reduction": Family(_any_rank("UnaryReductionBenchmark")),
    "normalisation": Family(ROW_SHAPES),
    "blas": Family(
        Shapes(
            core=[(2, 64, 64, 64), (2, 256, 256, 256)],
            large=[(16, 1024, 1024, 1024), (2, 4096, 4096, 4096)],
            more=[(1, 1, 1024, 1024), (1, 8, 1024, 1024), (3, 127, 255, 129)],
            desc="B, M, N, K",
            keys=("BlasBenchmark",),
        ),
        metrics=MATRIX_METRICS,
        more_metrics=MORE_MATRIX_METRICS,
        layouts=("row_major", "column_major"),
    ),
    "convolution": Family(
        Shapes(
            core=[(2, 8, 16, 16, 8, 3, 3, 1, 1, 1), (4, 32, 28, 28, 32, 3, 3, 1, 1, 1)],
            large=[(32, 64, 56, 56, 64, 3, 3, 1, 1, 1), (32, 256, 28, 28, 512, 3, 3, 2, 1, 1)],
            more=[(2, 3, 112, 112, 32, 7, 7, 2, 3, 1), (4, 32, 28, 28, 32, 3, 3, 1, 1, 32)],
            desc="N, C_in, H, W, C_out, K_h, K_w, stride, padding, groups",
            keys=("Conv2DBenchmark",),
        ),
        metrics=MATRIX_METRICS,
        more_metrics=MORE_MATRIX_METRICS,
    ),
    "attention": Family(
        Shapes(
            core=[(1, 4, 64, 32), (1, 8, 256, 64)],
            large=[(4, 32, 1024, 64), (4, 32, 2048, 128)],
            more=[(2, 4, 197, 64), (1, 4, 512, 128)],
            desc="B, H, S, D, (KV heads, KV length)",
            keys=("AttentionBenchmark",),
        ),
        dtypes=HALVES,
        metrics=MATRIX_METRICS,
        more_metrics=MORE_MATRIX_METRICS,
    ),
    "indexing": Family(Shapes(ROW_SHAPES.core, ROW_SHAPES.large, ROW_SHAPES.more, keys=("TensorSelectBenchmark",))),
    "concatenation": Family(_any_rank("ConcatBenchmark"), dtypes=FLOATS + INTEGERS),
}


def family_name(typed: str) -> str:
    return typed.strip().lower().replace("normalization", "normalisation")


def one_tensor(make: Tensors, shape: Shape) -> Sequence[Any]:
    return (make(shape),)


@dataclass(frozen=True)
class Operator:
    name: str
    reference: Function
    """Plain eager torch: a function, or its name as `module:attr`."""
    inputs: Inputs = one_tensor
    family: str = "pointwise"
    """Gives the default shapes, dtypes and metrics."""
    shapes: Shapes | Sequence[Shape] | None = None
    dtypes: Sequence[object] | None = None
    candidate: Function | None = None
    """What is timed against the reference. None is the reference itself, as the pipeline compiles it."""
    tolerance: float | None = None
    """The relative error allowed. None is the dtype's own."""
    checked: Callable[[Any], Any] | None = None
    """Picks what to check from the outputs, where the rest may rightly differ, as indices do among ties."""

    def __post_init__(self) -> None:
        require_choice(f"family of operator {self.name}", family_name(self.family), FAMILIES)
        if not self.default_shapes.core or not self.default_dtypes:
            raise InputError(f"Operator {self.name} needs at least one shape and one dtype. None takes the family's.")

    @property
    def family_defaults(self) -> Family:
        return FAMILIES[family_name(self.family)]

    @property
    def default_shapes(self) -> Shapes:
        if self.shapes is None:
            return self.family_defaults.shapes
        return self.shapes if isinstance(self.shapes, Shapes) else Shapes(self.shapes)

    @property
    def default_dtypes(self) -> list[str]:
        return [dtype_name(dtype) for dtype in (self.family_defaults.dtypes if self.dtypes is None else self.dtypes)]
