"""What the arguments of a model call say of its work: their shapes, and the values of masks and lengths."""

import inspect
import re
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, islice
from math import prod
from typing import Any

import numpy
import torch

from runner.flops.work import HIDES
from runner.torch_private import process, taps

Shapes = tuple[tuple[int, ...], ...]

MOST_TENSORS = 12
MOST_LEVELS = 3
MOST_VALUES = 2**20
"""Of a larger mask, only evenly spaced rows are read."""
MOST_MODELS = 4096
ROLES = {
    "padding": re.compile(r"(^|_)attention_mask"),
    "key_padding": re.compile(r"padding_mask"),
    "mask": re.compile(r"mask"),
    "positions": re.compile(r"position_ids|(^|_)(input_pos|positions)(_|$)"),
    "starts": re.compile(r"cu_seq"),
    "lengths": re.compile(r"(^|_)(lengths|lens|seqlens)(_|$)"),
}
LENGTH = re.compile(r"(^|_)(start_pos|pos|offset|len|length)$")


@dataclass(slots=True)
class Model:
    """A module with weights, or a compiled graph."""

    key: Hashable
    names: Sequence[str]
    """Of its positional parameters."""
    place: torch.device | None
    window: int = 0
    """Of its sliding attention, where a config tells."""
    is_trained: bool = False


@dataclass(slots=True)
class Call:
    head: Hashable
    """What is called, and how. Calls with one head differ only in sizes."""
    shapes: Shapes
    values: list[tuple[str, torch.Tensor]]
    """By role. They are on their way to the host, and can be read once the device has reached the step's end."""
    tokens: tuple[int, ...] | None
    """The shape of its token ids."""
    place: torch.device | None
    window: int


class CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule, optimizer: object) -> None:
        """`optimizer` is the one whose step the graph is, if any."""
        from runner.flops.live_graphs import Graph

        inputs = taps.inputs_of(module)
        weights = [each for _, each in inputs if isinstance(each, torch.nn.Parameter)]
        self.counted = Graph(module)
        self.optimizer = None if optimizer is None else id(optimizer)
        self.model = Model(object(), (), weights[0].device) if weights else None
        self.data = [
            (place, name)
            for place, (name, each) in enumerate(inputs)
            if isinstance(each, torch.Tensor) and not isinstance(each, torch.nn.Parameter) and "buffers" not in name
        ]
        """Its other tensors, by their places among its arguments."""


class Models:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[torch.nn.Module], Model | None]] = {}

    def of(self, module: torch.nn.Module) -> Model | None:
        """None for one without weights, such as a loss or a transform."""
        known = self._known.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._known) > MOST_MODELS:
                self._known.clear()
            inner = taps.unwrapped(module)
            known = self._known[id(module)] = weakref.ref(module), _model(module) if inner is module else self.of(inner)
        return known[1]

    def modules(self) -> list[torch.nn.Module]:
        """Those that the script has called, without their wrappers."""
        return [taps.unwrapped(module) for held, _ in list(self._known.values()) if (module := held()) is not None]


def _model(module: torch.nn.Module) -> Model | None:
    weights: list[torch.Tensor] = [*module.parameters()] or [*module.buffers()]
    if not weights:
        return None
    if not process.compile_counts().compiles:
        taps.untap_leaves(module)
    try:
        names = list(inspect.signature(module.forward).parameters)
    except (TypeError, ValueError):  # TorchScript
        names = []
    sizes = tuple(() if torch.nn.parameter.is_lazy(weight) else tuple(weight.shape) for weight in weights)
    return Model((type(module).__qualname__, hash(sizes)), names, weights[0].device, _window_of(module))


def _window_of(module: torch.nn.Module) -> int:
    configs = (vars(each).get("config") for each in module.modules())
    windows = (getattr(config, "sliding_window", None) for config in configs)
    return next((window for window in windows if type(window) is int and window > 0), 0)


def describe_call(model: Model, has_gradients: bool, named: Iterable[tuple[str, Any]]) -> Call:
    forms: list[Hashable] = []
    shapes: list[tuple[int, ...]] = []
    values, tokens, place = [], None, None
    for name, value in islice(_leaves(named, MOST_LEVELS), MOST_TENSORS):
        if type(value) is int:
            forms.append(name)
            shapes.append((1, value))
            continue
        shape, dtype = tuple(value.shape), value.dtype
        forms.append((name, len(shape), dtype))
        shapes.append(shape)
        place = place if value.is_cpu else value.device
        role = _role(name) or ("mask" if dtype is torch.bool else None)
        if role and type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided:
            values.append(_fetched(role, value.detach()))
        elif len(shape) == 2 and dtype in (torch.int64, torch.int32) and (tokens is None or name == "input_ids"):
            tokens = shape
    return Call(
        (model.key, has_gradients, tuple(forms)), tuple(shapes), values, tokens, place or model.place, model.window
    )


def _leaves(named: Iterable[tuple[Any, Any]], levels: int) -> Iterator[tuple[str, Any]]:
    """Tensors, and numbers that are lengths."""
    for name, value in named:
        if value is None or type(value) is bool:
            continue
        if isinstance(value, torch.Tensor):
            if value.is_nested:
                yield str(name), value.numel()
            elif value.dim():
                yield str(name), value
        elif type(value) is int:
            if LENGTH.search(str(name)):
                yield str(name), value
        elif not levels:
            continue
        elif isinstance(value, list | tuple):
            yield from _leaves(((name, item) for item in value[:MOST_TENSORS]), levels - 1)
        elif isinstance(value, Mapping):
            yield from _leaves(islice(value.items(), 4 * MOST_TENSORS), levels - 1)
        elif type(value).__name__ in ("DynamicCache", "EncoderDecoderCache"):
            yield str(name), int(value.get_seq_length())
        elif hasattr(type(value), "__dataclass_fields__"):
            yield from _leaves(getattr(value, "__dict__", {}).items(), levels - 1)


@lru_cache(maxsize=4096)
def _role(name: str) -> str | None:
    return next((role for role, pattern in ROLES.items() if pattern.search(name)), None)


def _fetched(role: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    is_mask = role in ("padding", "key_padding", "mask")
    if is_mask and tensor.dim() > 2:
        stride = max(1, tensor.numel() // MOST_VALUES)
        rows = tensor[..., stride // 2 :: stride, :]
        visible = (rows > HIDES if rows.is_floating_point() else rows).count_nonzero()
        role, tensor = "pairs", visible.double() * (tensor.numel() / max(1, rows.numel()))
    elif tensor.numel() > MOST_VALUES:
        tensor = tensor.new_zeros(1)
    elif tensor.is_floating_point():
        tensor = tensor != 0
    return role, tensor.to("cpu", non_blocking=True, copy=True)


def read_values(call: Call) -> tuple[list[float], int]:
    """Sums of which attention's work is a linear function, and how many of the tokens are padding."""
    sums: list[float] = []
    padding, window = 0, call.window
    for role, tensor in call.values:
        values = numpy.atleast_1d(tensor.numpy())
        if role in ("pairs", "positions"):
            sums += [float(values.sum()), float(numpy.minimum(values, window - 1).sum()) if window else 0]
        elif role in ("starts", "lengths"):
            sums += _of_lengths(numpy.diff(values) if role == "starts" else values, call)
        else:
            marked = numpy.atleast_2d(values != 0).cumsum(axis=-1)
            sums += [*_of_lengths(marked[:, -1:], call), float(marked.sum())]
            sums.append(float(marked[:, :-window].sum()) if window else 0)
            if role != "mask" and values.shape == call.tokens:
                total = int(marked[:, -1:].sum())
                padding = padding or (total if role == "key_padding" else values.size - total)
    if window and call.tokens:
        beyond = max(call.tokens[1] - window, 0)
        sums.append(call.tokens[0] * beyond * (beyond + 1))
    return sums, padding


def _of_lengths(lengths: numpy.ndarray[Any, Any], call: Call) -> list[float]:
    """The keys of one sequence may meet the queries of another, as in cross-attention."""
    total = float(lengths.sum())
    return [total, float(numpy.square(lengths, dtype=float).sum()), *(total * prod(each[1:]) for each in call.shapes)]


@lru_cache(maxsize=1024)
def size_terms(shapes: Shapes) -> tuple[int, ...]:
    """Products of which matmuls, convolutions and attention over such tensors are a linear function."""
    terms = [1]
    for shape in shapes:
        size = prod(shape)
        terms += [size, size * prod(shape[1:]), shape[0]]
        terms += [size * length for length in shape] + [shape[0] * length for length in shape[1:]]
    return (*terms, *(prod(one) * prod(other[1:]) for one, other in combinations(shapes, 2)))
