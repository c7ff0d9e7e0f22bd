"""The parts of a transformers model that a layout splits, and whether a layout divides them."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from runner.errors import ImpossibleError
from runner.layout import Layout
from runner.torch_private import MissingNameError, collectives, find, needed_for
from runner.workloads.blocks import blocks_of, has_weights, unwrapped
from runner.workloads.instance import Instance

COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
# Such a module stays whole. Its gradients are summed over the ranks, like those of any other that is not split.
KEPT_WHOLE = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "replicate")
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
HEADS = {"num_attention_heads": "attention heads", "num_key_value_heads": "key-value heads"}


@dataclass
class Structure:
    layers: list[nn.Module] = field(default_factory=list)
    """The decoder's, in order. Empty where the sequence is not split."""
    attentions: list[Any] = field(default_factory=list)
    styles: dict[Any, str] = field(default_factory=dict)
    """By linear layer, how the model's own plan splits it."""
    splits_heads: bool = False
    experts: list[Any] = field(default_factory=list)
    config: Any = None
    seq: int = 0

    def why_not(self, layout: Layout) -> str | None:
        """Where the layout leaves a remainder."""
        tensor, context = f"distributed.tensor={layout.tensor}", f"distributed.context={layout.context}"
        both = " x ".join(text for text, size in ((tensor, layout.tensor), (context, layout.context)) if size > 1)
        needs = [
            (f"distributed.expert={layout.expert}", layout.expert, each.num_experts, "experts") for each in self.experts
        ]
        if self.layers:
            heads = {what: getattr(self.config, name, None) or 0 for name, what in HEADS.items()}
            needs += [(tensor, layout.tensor, count, what) for what, count in heads.items() if self.splits_heads]
            by_head = (both, layout.sequence_parts) if self.splits_heads else (context, layout.context)
            needs.append((*by_head, self.config.num_attention_heads, "attention heads"))
            needs.append((both, layout.sequence_parts, self.seq, "tokens of a sequence"))
        for linear, style in self.styles.items():
            needs.append((tensor, layout.tensor, linear.weight.shape[style in ROWS], "features of a linear layer"))
        for setting, size, count, what in needs:
            if count % size:
                return f"{setting} does not divide the {count} {what}"
        # The last token has no label.
        return f"{both} leaves a rank only one token" if self.layers and 1 < layout.sequence_parts == self.seq else None


def structure_of(instance: Instance, layout: Layout) -> Structure:
    """Refuses a model that the layout cannot split. The instance may be on meta."""
    if not layout.is_split:
        return Structure()
    model: Any = instance.module
    asked = " and ".join(f"distributed.{name}" for name in ("tensor", "context", "expert") if getattr(layout, name) > 1)
    try:
        with needed_for(asked):
            find(collectives.PATHS["derivatives"])
    except MissingNameError as error:
        raise ImpossibleError(f"This torch is too old for {asked}. Use torch 2.11 or later.") from error
    try:
        found = _read(instance, layout)
    except _Unsuited as reason:
        raise ImpossibleError(
            f"{asked} cannot split {type(model).__name__}: {reason}. distributed.strategy=fsdp2 alone can shard it."
        ) from None
    layout.require(found.why_not)
    return found


class _Unsuited(Exception):
    pass


def _read(instance: Instance, layout: Layout) -> Structure:
    model: Any = instance.module
    if not (hasattr(model, "config") and hasattr(model, "base_model") and instance.calls_are_alike):
        raise _Unsuited("only workload=hf has the plans for that")
    if instance.kind == "decode":
        raise _Unsuited("a decode step has no sequence to divide")
    if instance.kind == "prefill":
        raise _Unsuited("a prefill step keeps a cache and takes only the last position")
    # transformers' interface for experts marks each module that holds them all in one tensor.
    found = Structure(config=model.config, experts=[each for each in model.modules() if hasattr(each, "has_gate")])
    if layout.expert > 1 and not found.experts:
        raise _Unsuited("it has no experts that follow transformers' interface for them")
    if layout.expert > 1 and any(
        len(weight) != each.num_experts for each in found.experts for weight in each.parameters()
    ):
        raise _Unsuited("its experts share weights")
    if layout.sequence_parts > 1:
        _read_decoder(model, found)
        found.seq = instance.kwargs["input_ids"].shape[1]
    if layout.tensor > 1:
        _read_plan(model, found)
    if layout.context > 1:
        if not hasattr(model.base_model, "rotary_emb"):
            raise _Unsuited("it has no rotary position embedding for all layers")
        if "flash" in model.config._attn_implementation:
            raise _Unsuited(f"{model.config._attn_implementation} cannot be wrapped. Leave workload.attention out")
    return found


def _read_decoder(model: Any, found: Structure) -> None:
    """Each rank gets some of the tokens, so nothing but attention may mix them."""
    found.layers = list(filter(has_weights, getattr(model.base_model, "layers", ())))
    if not (type(model).__name__.endswith("ForCausalLM") and found.layers and found.layers == blocks_of(model)):
        raise _Unsuited("it is not a causal language model with one list of layers")
    mixes_otherwise = not set(getattr(model.config, "layer_types", None) or ()) <= ATTENTION_LAYERS
    if mixes_otherwise or any(isinstance(each, nn.Conv1d) for each in model.modules()):
        raise _Unsuited("it mixes tokens outside attention")
    found.attentions = [getattr(unwrapped(layer), "self_attn", None) for layer in found.layers]
    for kind in set(map(type, found.attentions)):
        code = getattr(inspect.unwrap(getattr(kind, "forward", kind)), "__code__", None)
        if not code or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
            raise _Unsuited("its attention does not follow transformers' interface")
    if any(list(each.parameters(recurse=False)) for each in found.attentions):
        raise _Unsuited("its attention has weights for each head")


def _read_plan(model: Any, found: Structure) -> None:
    plan = {
        re.compile(re.escape(path).replace(r"\*", r"\d+")): style
        for path, style in (model.config.base_model_tp_plan or {}).items()
    }
    in_experts = {part for each in found.experts for part in (each, *each.parameters())}
    for number, layer in enumerate(map(unwrapped, found.layers)):
        for name, part in (
            *layer.named_modules(prefix=f"layers.{number}"),
            *layer.named_parameters(f"layers.{number}"),
        ):
            style = next((style for path, style in plan.items() if path.fullmatch(name)), None)
            if style is None or style in KEPT_WHOLE or part in in_experts:
                continue
            if style not in (*COLUMNS, *ROWS) or not isinstance(getattr(part, "base_layer", part), nn.Linear):
                raise _Unsuited(f"its plan splits {name} as {style}, and only linear layers can be split")
            found.styles[part] = style
    if not all(any(child in found.styles for child in each.children()) for each in found.attentions):
        raise _Unsuited("its config has no plan for tensor parallelism")
    for owner in (module for layer in found.layers for module in layer.modules()):
        styles = {found.styles[child] for child in owner.children() if child in found.styles}
        if styles and (styles.isdisjoint(ROWS) or styles.isdisjoint(COLUMNS)):
            raise _Unsuited(f"its plan does not split {type(owner).__name__} by columns and then by rows")
    found.splits_heads = any(found.styles.get(child) == "colwise" for child in found.attentions[0].children())
