"""The KV cache: a prefill step fills it, and a decode step takes one token on it, the same one every time."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from runner.errors import InputError
from runner.reach import tensors_reached
from runner.tensors import bytes_of
from runner.workloads.instance import Instance

PREFILL_CHUNK = 2048
# By the version of transformers and the kind of model.
CACHE_NAMES = ("past_key_values", "cache_params", "cache")


def cache_bytes(instance: Instance) -> int:
    """Of the cache once it holds every token, as it does after the step. The instance must be on meta."""
    _, ids = token_input(instance)
    return bytes_of(_tensors_of(_fill_cache(instance, [ids])))


def cache_of(outputs: Any) -> list[torch.Tensor]:
    return _tensors_of([outputs.get(name) for name in CACHE_NAMES])


def prepare_prefill(instance: Instance) -> None:
    """Each call then makes a new cache, and takes the logits of the last position alone."""
    model: Any = instance.module
    instance.kwargs["use_cache"] = True
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        instance.kwargs["logits_to_keep"] = 1
    elif (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(lambda _, given: (given[0][:, -1:], *given[1:]))


def prepare_decode(instance: Instance) -> None:
    """Fill the cache with all tokens but the last, which becomes the step's input."""
    name, ids = token_input(instance)
    # In chunks, since the logits of a whole long prompt can outweigh the model.
    cache = _fill_cache(instance, ids[:, :-1].split(PREFILL_CHUNK, dim=1))
    instance.kwargs[name] = ids[:, -1:].clone()
    own = getattr(cache, "self_attention_cache", cache)
    filled = [(layer, _fields(layer)) for layer in getattr(own, "layers", [own])]

    def rewind() -> None:
        # A layer grows by making new tensors, so putting the old ones back undoes the step.
        for layer, fields in filled:
            vars(layer).update(fields)
            vars(layer).update(_fields(layer))

    instance.rewind = rewind
    # A recurrent layer overwrites its state instead.
    appended = {id(getattr(layer, name, None)) for layer, _ in filled for name in ("keys", "values")}
    instance.held_inputs = [tensor for tensor in _tensors_of(own) if id(tensor) not in appended]


def _fields(layer: object) -> dict[str, Any]:
    return {name: copy.copy(value) if isinstance(value, list | dict) else value for name, value in vars(layer).items()}


def token_input(instance: Instance) -> tuple[str, torch.Tensor]:
    model: Any = instance.module
    name = "decoder_input_ids" if "decoder_input_ids" in instance.kwargs else "input_ids"
    if not model.can_generate() or name not in instance.kwargs:
        raise InputError(f"{type(model).__name__} generates no tokens, so it has no {instance.kind} step. Try forward.")
    return name, instance.kwargs[name]


def _fill_cache(instance: Instance, chunks: Iterable[torch.Tensor]) -> Any:
    model: Any = instance.module
    name, _ = token_input(instance)
    instance.kwargs["use_cache"] = True
    accepted = inspect.signature(model.forward).parameters
    cache_name, cache = next(filter(accepted.__contains__, CACHE_NAMES), CACHE_NAMES[0]), None
    for chunk in chunks:
        instance.kwargs[name] = chunk
        outputs = instance.evaluate()
        cache = instance.kwargs[cache_name] = outputs.get(cache_name)
        if name == "decoder_input_ids":
            encoded = (outputs.encoder_last_hidden_state,)
            instance.kwargs = {"encoder_outputs": encoded, "use_cache": True, cache_name: cache}
    if cache is None:
        raise InputError(f"{type(model).__name__} keeps no KV cache, so it has no {instance.kind} step. Try forward.")
    return cache


def _tensors_of(cache: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_reached(cache) if tensor.dim()]
