"""A whole request on a decoder, with the time at which each token was ready."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.errors import InputError
from runner.optimize.decoding.base import Decoder


class Generation(NamedTuple):
    tokens: Tensor
    """[batch, new tokens]."""
    seconds: list[float]
    """From the call until each token was ready on the device."""


def sample(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    """A temperature of 0 takes the likeliest token. A `top_k` of 0 draws from all."""
    if not temperature:
        return logits.argmax(1)
    likeliest, tokens = logits.topk(min(top_k, logits.shape[1]), sorted=False) if top_k else (logits, None)
    odds = (likeliest.float() / temperature).softmax(1)
    # What multinomial does, without its checks of the input, which take more launches than the draw.
    drawn = (odds / torch.empty_like(odds).exponential_()).argmax(1, keepdim=True)
    return (drawn if tokens is None else tokens.gather(1, drawn))[:, 0]


def generate(
    decoder: Decoder,
    input_ids: Tensor,
    new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 50,
    attention_mask: Tensor | None = None,
) -> Generation:
    """Exactly `new_tokens`, whatever they are. The host waits for the device only at the end."""
    if new_tokens < 1 or temperature < 0 or top_k < 0:
        raise InputError("generate needs at least one new token, and a temperature and top_k of 0 or more.")
    decoder.require_room(len(input_ids), input_ids.shape[1] + new_tokens - 1)
    marks = [_mark(input_ids.device)]
    tokens = [sample(decoder.prefill(input_ids, attention_mask), temperature, top_k)]
    marks.append(_mark(input_ids.device))
    for _ in range(new_tokens - 1):
        tokens.append(sample(decoder.step(tokens[-1]), temperature, top_k))
        marks.append(_mark(input_ids.device))
    return Generation(torch.stack(tokens, 1), [_between(marks[0], mark) for mark in marks[1:]])


def _mark(where: torch.device) -> Any:
    if where.type == "cpu":
        return time.perf_counter()
    api = torch.get_device_module(where)
    return api.current_stream(where).record_event(api.Event(enable_timing=True))


def _between(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end) / 1e3)
