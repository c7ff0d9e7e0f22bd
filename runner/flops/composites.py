"""Attention and recurrent layers are counted as wholes, before each device breaks them up in its own way."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.attention.flex_attention as flex

from runner.flops.calls import STATE, call_as_whole
from runner.flops.catalog import POSITIONAL, formula_of
from runner.imports import when_imported
from runner.tensors import tensors_in
from runner.torch_private import autograd, dispatch
from runner.torch_private.operators import open_library
from runner.undo import UndoLog

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
RECURRENT = [
    overload for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu) for overload in (layer.input, layer.data)
]
CHUNKED_LOSSES = "torch.nn.modules.linear_cross_entropy"
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1", "AutogradMeta")


def intercept_composites(undo: UndoLog) -> None:
    intercept_layers(undo)
    dispatch.allow_flex_attention_on_meta(undo)
    undo.set_attribute(flex, "flex_attention_hop", partial(_flex_with_its_bias, flex.flex_attention_hop))


def intercept_layers(undo: UndoLog, wrap: Callable[[Any], Any] = lambda kernel: kernel) -> None:
    """A kernel above autograd sees every caller, where a patched Python function would miss aliases and C++."""
    _intercept([ATTENTION, *RECURRENT], undo, wrap)
    waiting = when_imported(CHUNKED_LOSSES, lambda: _intercept(_chunked_losses(), undo, wrap))
    undo.defer("the wait for the chunked losses", waiting)


def _intercept(ops: list[Any], undo: UndoLog, wrap: Callable[[Any], Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a vendor's kernel is overridden, which is called all the same
        for op in ops:
            library = open_library(op.namespace, "IMPL", undo)
            for key in AUTOGRAD_KEYS:
                kernel = partial(_counted, op, dispatch.composites_kernel(op, key))
                library.impl(op, wrap(kernel), key, with_keyset=True)


def _flex_with_its_bias(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only Dynamo gives a gradient to what a score function captures, and the matmuls behind it need one."""
    output, *rest = attend(*args, **kwargs)
    captured = inspect.getclosurevars(args[3]).nonlocals if STATE.tally and inspect.isfunction(args[3]) else {}
    for bias in tensors_in(captured):
        if bias.requires_grad:
            output = output + bias.flatten()[:0].sum().to(output.dtype)
    return output, *rest


def _chunked_losses() -> list[Any]:
    """The operators of `F.linear_cross_entropy`, which a torch that has them registers on first use."""
    names = [name.removeprefix("torch_nn::") for name in POSITIONAL if name.startswith("torch_nn::")]
    return [getattr(torch.ops.torch_nn, name).default for name in names if hasattr(torch.ops.torch_nn, name)]


def _counted(op: Any, original: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
    run: Callable[..., Any] = partial(original, keys)
    if op is ATTENTION and STATE.meta_attention and args[0].is_meta:
        run = STATE.meta_attention
    elif op is ATTENTION and STATE.is_observed and _has_quick_meta_form(*args, **kwargs):
        run = _attention_on_meta
    formula = STATE.tally and formula_of(op)
    if op is ATTENTION and autograd.replays_attention(dispatch.modes()):
        formula = None
    return call_as_whole(dispatch.name_of(op), formula, run, args, kwargs) if formula else run(*args, **kwargs)


def _has_quick_meta_form(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, *_: Any, **options: Any
) -> bool:
    return (
        query.is_meta
        and torch.backends.cuda.flash_sdp_enabled()
        and query.dim() == key.dim() == 4
        and key.shape == value.shape
        and (len(query), query.shape[3], query.dtype, query.dtype) == (len(key), key.shape[3], key.dtype, value.dtype)
        and (query.shape[1] % key.shape[1] == 0 if options.get("enable_gqa") else query.shape[1] == key.shape[1])
        and not (attn_mask is not None and attn_mask.requires_grad)
    )


def _attention_on_meta(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> Any:
    """One operator, which saves what a real kernel saves, in place of the twenty of the plain form."""
    return dispatch.cpu_flash_attention(query, key, value)[0]
