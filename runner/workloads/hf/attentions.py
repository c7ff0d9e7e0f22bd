"""Which attention back ends a transformers model could run, beside the one that it does."""

from typing import Any

SUPPORTED_IF = {"sdpa": "_supports_sdpa", "flex_attention": "_supports_flex_attn"}


def other_attentions(model: Any) -> list[str]:
    """Empty for any other model."""
    if not getattr(model, "_can_set_attn_implementation", lambda: False)():
        return []
    in_use = model.config._attn_implementation
    return [name for name, flag in SUPPORTED_IF.items() if name != in_use and getattr(model, flag, False)]
