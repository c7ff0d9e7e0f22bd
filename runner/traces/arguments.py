"""A recorded call's arguments as a FLOP formula takes them: tensors on meta, and plain values."""

from typing import Any

import torch
from msgspec import DecodeError, json

from runner.profiles.events import Label

DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "c10::complex<float>": torch.complex64,
    "c10::complex<double>": torch.complex128,
    "bool": torch.bool,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "int": torch.int32,
    **dict.fromkeys(("short", "short int"), torch.int16),
    **dict.fromkeys(("long", "long int", "long long", "__int64"), torch.int64),
}
PLAIN = ("Scalar", "ScalarList")


class Unknown:
    """A value that the profiler left out. A formula that uses it fails."""

    def __bool__(self) -> bool:
        raise ValueError("The trace does not hold this value.")


UNKNOWN = Unknown()


def arguments_of(label: Label) -> list[Any]:
    """One for each argument of the schema. Every floating-point tensor is taken to need its gradient."""
    dims, types = label.dims or [], label.types or []
    values = label.values or [""] * len(types)
    first = next(filter(None, map(_dtype, types)), torch.float32)
    return [_argument(*each, first) for each in zip(types, dims, values, strict=True)]


def meta_tensor(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def _dtype(name: str) -> torch.dtype | None:
    found = DTYPES.get(name) or getattr(torch, name.removeprefix("c10::").lower(), None)
    return found if isinstance(found, torch.dtype) else None


def _argument(kind: str, dims: Any, value: str, first: torch.dtype) -> Any:
    if kind in PLAIN:
        try:
            return json.decode(value.lower().removesuffix("."))
        except DecodeError:
            return UNKNOWN
    if kind == "TensorList":  # It has no dtypes, and no shapes where it is long.
        return [meta_tensor(shape, first) for shape in dims] or UNKNOWN
    if dtype := _dtype(kind):
        return meta_tensor(dims, dtype)
    return UNKNOWN if kind else None
