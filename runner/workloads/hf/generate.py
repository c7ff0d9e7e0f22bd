"""A whole request: the prompt, then tokens sampled one by one."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch

from runner.workloads.instance import Instance

# transformers' defaults for sampling.
TEMPERATURE, TOP_K = 1.0, 50


def prepare_generate(instance: Instance) -> None:
    """With the model's own `generate`. No token ends the request, so that each does the same work."""
    model: Any = instance.module
    settings = type(model.generation_config)(
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=TOP_K,
        max_new_tokens=instance.new_tokens,
        pad_token_id=0,
        decoder_start_token_id=0,
        use_cache=True,
    )
    # `generate` fills what its settings leave open, such as the end token, from the model's.
    model.generation_config = settings
    instance.kwargs = {model.main_input_name: instance.kwargs[model.main_input_name]}
    if model.main_input_name == "input_ids":
        instance.kwargs["attention_mask"] = torch.ones_like(instance.kwargs["input_ids"])
    instance.call = _timed_generate(model, instance.requests.append)


def _timed_generate(model: Any, keep: Callable[[list[float]], None]) -> Callable[..., Any]:
    from transformers import GenerationMixin

    def request(**inputs: Any) -> Any:
        clock = _Clock()
        # Whisper's own splits a recording into segments, and may sample one several times.
        tokens = GenerationMixin.generate(model, **inputs, streamer=clock)
        keep(clock.seconds[1:])
        return tokens

    return request


class _Clock:
    """A streamer. It is given the prompt and then each token, on the host."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = perf_counter()

    def put(self, _: object) -> None:
        self.seconds.append(perf_counter() - self._start)

    def end(self) -> None:
        pass


def standing_for(first: int, last: int, config: Any) -> Iterator[tuple[int, float]]:
    """A few contexts, and how many times to take each, whose work sums to that of all from `first` to `last`.

    The work grows in a line, but for where a window fills or a chunk starts anew.
    """
    bends = [getattr(config, name, None) for name in ("sliding_window", "index_topk")]
    if chunk := getattr(config, "attention_chunk_size", None):
        bends += range(first // chunk * chunk, last, chunk)
    starts = sorted({first, *(bend + 1 for bend in bends if bend and first <= bend < last)})
    for start, after in pairwise([*starts, last + 1]):
        ends = dict.fromkeys((start, after - 1))
        yield from ((context, (after - start) / len(ends)) for context in ends)
