"""Builds the fastest decoder that gives what the model's own forward gives."""

import inspect
import logging
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

from runner.devices.base import Device
from runner.devices.detect import CLASS_NAMES, device_class
from runner.errors import OUT_OF_MEMORY, InputError, RunError, first_cause
from runner.optimize.decoding.base import Decoder
from runner.optimize.decoding.loop import LoopDecoder
from runner.optimize.decoding.merging import merge_weights
from runner.optimize.decoding.operators import Operators
from runner.optimize.decoding.static_cache import StaticCacheDecoder, why_no_static_cache
from runner.optimize.decoding.structure import Stack, UnknownModelError, read_stack
from runner.optimize.providers import is_interpreting
from runner.optimize.quantise import QuantisedWeight
from runner.undo import UndoLog

CHECKED_PROMPT, CHECKED_STEPS = 4, 3
LEAST_CAPACITY = CHECKED_PROMPT + CHECKED_STEPS
# Of the logits' norm. Rounding to 16 bits moves those of a deep model by several percent; a wrong kernel, by about 1.
TOLERANCES = {torch.float32: 0.02, torch.float16: 0.1, torch.bfloat16: 0.25}

Kind = TypeVar("Kind", bound=Decoder)
log = logging.getLogger(__name__)


class MismatchError(RunError):
    pass


def why_no_decoder(model: Any) -> str | None:
    """None where `open_decoder` has a path for the model."""
    try:
        read_stack(model)
    except UnknownModelError:
        return why_no_static_cache(model)
    return None


def open_decoder(model: Any, batch: int, capacity: int, undo: UndoLog, graph: bool = True) -> Decoder:
    """For `batch` sequences of up to `capacity` tokens, until `undo` unwinds. The model must be in eval mode."""
    if batch < 1 or capacity < 1:
        raise InputError(f"A decoder needs at least one sequence of one token, not {batch} of {capacity}.")
    decoder: Decoder | None = None
    try:
        stack = read_stack(model)
        merge_weights(stack, undo)
        use_quantised_kernels(model, undo, in_forward=False)
        decoder = open_loop(model, stack, batch, capacity, graph)
    except UnknownModelError as unknown:
        why_no_loop = str(unknown)
    # Outside the handler, whose error would else pass for the first cause of any later one.
    if decoder is None:
        if reason := why_no_static_cache(model):
            raise InputError(f"There is no decoder for this model: {reason}.")
        use_quantised_kernels(model, undo)
        decoder = open_static_cache(model, why_no_loop, batch, capacity, graph)
    undo.defer("a decoder", decoder.close)
    return decoder


def use_quantised_kernels(model: Any, undo: UndoLog, *, in_forward: bool = True) -> None:
    """Where Triton runs. The model's own forward would else dequantise all its weights for each token."""
    is_quantised = any(isinstance(module, QuantisedWeight) for module in model.modules())
    if is_quantised and (model.device.type == "cuda" or is_interpreting()) and find_spec("triton"):
        from runner.optimize.decoding.quantised_layers import QuantisedLayers

        QuantisedLayers(_device_of(model.device), is_step=True).install(model, undo, in_forward=in_forward)


def open_static_cache(model: Any, reason: str, batch: int, capacity: int, graph: bool = True) -> Decoder:
    build = partial(StaticCacheDecoder, model, batch, max(capacity, LEAST_CAPACITY), _device_of(model.device))
    return _checked(build, model, graph, [reason])


def open_loop(model: Any, stack: Stack, batch: int, capacity: int, graph: bool = True) -> LoopDecoder:
    """Raises `UnknownModelError` where no operators give the model's own logits."""
    device, reasons = _device_of(stack.device), list[str]()
    for load in _operators_for(device, reasons):
        try:
            kind = load()
            sizes, operators = (batch, max(capacity, LEAST_CAPACITY)), (kind(device, False), kind(device, True))
            return _checked(partial(LoopDecoder, stack, *sizes, *operators), model, graph, reasons)
        except Exception as error:
            _note(error, "an attempt failed", reasons)
    raise UnknownModelError("; ".join(reasons))


def _device_of(where: torch.device) -> Device:
    if where.type not in CLASS_NAMES:
        raise UnknownModelError(f"it is on '{where.type}'")
    return device_class(where.type)(where.index or 0)


def _operators_for(device: Device, reasons: list[str]) -> Iterator[Callable[[], type[Operators]]]:
    if device.kind == "npu":
        yield _npu_operators
    elif device.kind == "cuda" and not find_spec("triton"):
        reasons.append("Triton is not installed")
    elif device.kind == "cuda" or is_interpreting():
        yield _triton_operators
    yield lambda: Operators


def _npu_operators() -> type[Operators]:
    from runner.optimize.decoding.npu_operators import NpuOperators

    return NpuOperators


def _triton_operators() -> type[Operators]:
    from runner.optimize.decoding.triton_operators import TritonOperators

    return TritonOperators


def _note(error: Exception, what: str, reasons: list[str]) -> None:
    """No other path would need less memory."""
    if OUT_OF_MEMORY.search(str(error)):
        raise error
    log.debug(what, exc_info=error)
    reasons.append(f"{what} ({first_cause(error)})")


# A decoder outlives the call that made it, and a tensor of inference mode could not be written outside that mode.
@torch.inference_mode(False)
def _checked(build: Callable[[], Kind], model: Any, graph: bool, reasons: list[str]) -> Kind:
    """A decoder that passed the check, with a graph if that passed too."""
    decoder = build()
    ids, expected = _own_logits(model, decoder.batch)
    _compare(decoder, ids, expected, model.dtype)
    if graph and model.device.type != "cpu":
        try:
            decoder.prefill(ids[:, :CHECKED_PROMPT])
            decoder.capture()
            _compare(decoder, ids, expected, model.dtype)
        except Exception as error:
            _note(error, "its step runs without a graph", reasons)
            decoder.close()
            return _checked(build, model, False, reasons)
    decoder.reason = "; ".join(reasons) or None
    return decoder


def _own_logits(model: Any, batch: int) -> tuple[Tensor, Tensor]:
    """Random tokens, and the model's logits after each of the last few. The global generator is left alone."""
    classes, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    ids = torch.randint(classes, (batch, LEAST_CAPACITY), generator=generator, device="cpu").to(model.device)
    kept = {"logits_to_keep": CHECKED_STEPS} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return ids, model(ids, use_cache=False, **kept).logits[:, -CHECKED_STEPS:]


def _compare(decoder: Decoder, ids: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """By the median token, since rounding may send a few to other experts."""
    decoder.prefill(ids[:, :CHECKED_PROMPT])
    errors = [
        (decoder.step(tokens).float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1).clamp(min=1e-30)
        for tokens, wanted in zip(ids[:, CHECKED_PROMPT:].T, expected.unbind(1), strict=True)
    ]
    error = float(torch.cat(errors).cpu().median())
    if not error <= TOLERANCES.get(dtype, TOLERANCES[torch.float32]):
        raise MismatchError(f"the {decoder.path} path's logits differ from the model's own by {error:.0%}")
