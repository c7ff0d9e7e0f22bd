"""Counts a causal language model of transformers on meta, under each attention back end and expert implementation."""

import copy
import logging
import warnings
from dataclasses import dataclass, field

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from runner.errors import describe
from runner.stages.flops import count, on_meta

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS = 128
# Windows and chunks shorter than the sequence, so that each mask hides pairs. On meta, width costs nothing.
SMALL = {"num_hidden_layers": 6, "num_layers": 3, "sliding_window": 16, "attention_chunk_size": 32, "window_size": 16}
# What a default config leaves for a checkpoint to give.
UNSET = {"num_key_value_heads": 4, "head_dim": 64, "vocab_size": 512, "num_experts_per_tok": 2, "n_routed_experts": 8}
# Doge's `prepare_dynamic_mask` drops a BlockMask, so under flex attention it is not causal.
ANOTHER_MODEL = {("doge", "flex_attention")}
OF_A_CHECKPOINT = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 2048}},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "xmod": {"default_language": "en_XX"},
}


@dataclass
class Survey:
    model_type: str
    counts: dict = field(default_factory=dict)
    refusals: dict = field(default_factory=dict)

    @property
    def uncounted(self):
        return sorted({entry["op"] for counted in self.counts.values() for entry in counted.uncounted})

    @property
    def flops(self):
        return {way: counted.model for way, counted in self.counts.items()}

    @property
    def problem(self):
        if not self.counts:
            return f"refused: {next(iter(self.refusals.values()))}"
        if self.uncounted:
            return f"uncounted: {', '.join(self.uncounted)}"
        flops = {way: each for way, each in self.flops.items() if (self.model_type, way) not in ANOTHER_MODEL}
        if len(set(flops.values())) > 1:
            return f"differs: {self.flops}"
        if any(not 0 < counted.model <= counted.hardware for counted in self.counts.values()):
            return "model FLOPs are 0, or above hardware FLOPs"
        return None


def small_configs(model_type):
    """The smallest first. Some configs tie their depth to lists that only the default fits."""
    default = transformers.AutoConfig.for_model(model_type)
    text = default.get_text_config(decoder=True)
    known = text.to_dict()
    unset = {name: value for name, value in UNSET.items() if name in known and known[name] is None}
    small = {text.attribute_map.get(name, name): value for name, value in SMALL.items()}
    small = {name: value for name, value in small.items() if isinstance(known.get(name), int)}
    depth = text.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    decoder = {"is_decoder": True} if "is_decoder" in known else {}
    key = next((key for key, value in vars(default).items() if value is text), None)
    shallow, deep = small | decoder, {name: value for name, value in small.items() if name != depth} | decoder
    for some in (shallow, deep, shallow | unset, deep | unset):
        fields = some | OF_A_CHECKPOINT.get(model_type, {})
        yield lambda fields=fields: transformers.AutoConfig.for_model(model_type, **({key: fields} if key else fields))


def count_one(config, attention, experts):
    with on_meta():
        options = {"experts_implementation": experts} if experts else {}
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32, **options
            ).to("meta")
        model.train(config.model_type == "reformer")  # which has a backward pass only in that mode
        ids = (torch.arange(2 * TOKENS).view(2, TOKENS) % 50 + 5).to("meta")

        def step():
            logits = model(input_ids=ids, use_cache=False).logits
            logits.sum().backward()
            return logits

        return model, count(step)


def survey(model_type):
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _survey(Survey(model_type))
    finally:
        logging.disable(logging.NOTSET)


def _survey(found):
    def attempt(way, make_config, attention, experts=None):
        try:
            model, found.counts[way] = count_one(make_config(), attention, experts)
        except Exception as error:
            found.refusals.setdefault(way, " ".join(describe(error).split())[:200])
            return None
        found.refusals.pop(way, None)
        return model

    try:
        makers = list(small_configs(found.model_type))
    except Exception as error:
        found.refusals["config"] = " ".join(describe(error).split())[:200]
        return found
    for make_config in makers:
        if model := attempt("eager", make_config, "eager"):
            for attention, flag in (("sdpa", "_supports_sdpa"), ("flex_attention", "_supports_flex_attn")):
                if getattr(model, flag):
                    attempt(attention, make_config, attention)
            if model._can_set_experts_implementation():
                for experts in ("eager", "batched_mm", "grouped_mm"):
                    attempt(f"{experts} experts", make_config, "eager", experts)
            break
    return found
