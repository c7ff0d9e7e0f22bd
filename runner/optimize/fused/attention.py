"""Our attention kernels in a fused layer that is not compiled. In one that is, a rewrite puts them in."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from runner.optimize.rewrites import catalog
from runner.optimize.rewrites.attention import beats_cudnn


def with_our_kernels(attend: Any) -> Any:
    """An attention function of transformers, or one that takes its place."""
    return _sdpa if attend is sdpa_attention_forward and not torch.compiler.is_compiling() else attend


def _sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    is_plain = mask is None and not options["dropout"] and options.get("position_bias") is None
    is_half = query.dtype in catalog.HALF and query.dtype == key.dtype == value.dtype and type(query) is Tensor
    if not (is_plain and is_half and beats_cudnn(*query.shape[2:]) and catalog.has_hopper_kernels(query.device)):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    from runner.optimize.rewrites.ops.attention import attention

    attended = attention.overload([query, key, value], None, None, is_causal, options["scaling"], None, 0.0)
    return attended.transpose(1, 2), None
