"""The steps on which predictions are fitted and judged, as overrides. No figure is fitted to a step of HELD_OUT."""

from functools import cache


def hf(model_type, batch, seq=None, step="train", more=(), **config):
    settings = {"model_type": model_type, "batch": batch, "step": step} | ({"seq": seq} if seq else {})
    fields = [f"+workload.config.{key}={str(value).replace(' ', '')}" for key, value in config.items()]
    return ["workload=hf", *(f"workload.{key}={value}" for key, value in settings.items()), *fields, *more]


def decoder(model_type, batch, seq, hidden, mlp, layers, heads, kv_heads, vocab, **rest):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    return hf(model_type, batch, seq, num_attention_heads=heads, num_key_value_heads=kv_heads, **sizes, **rest)


def encoder(model_type, batch, seq, hidden, layers, heads, **rest):
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    return hf(model_type, batch, seq, num_attention_heads=heads, **sizes, **rest)


TIED, LONG = {"tie_word_embeddings": True}, {"max_position_embeddings": 16384}

FITTED = {
    "llama_1b_4l": ("dense", decoder("llama", 1, 4096, 2048, 8192, 4, 32, 8, 128256, **TIED, **LONG)),
    "llama_7b_2l": ("dense", decoder("llama", 4, 2048, 4096, 11008, 2, 32, 32, 32000)),
    "llama_amp": ("dense", decoder("llama", 8, 1024, 1536, 4096, 6, 12, 4, 32000, more=["dtype=amp_bf16"])),
    "llama_prefill": ("dense", decoder("llama", 1, 8192, 4096, 14336, 4, 32, 8, 32000, step="forward", **LONG)),
    "gpt2": ("dense", hf("gpt2", 8, 1024)),
    "gemma2_4l": ("dense", decoder("gemma2", 1, 4096, 2304, 9216, 4, 8, 4, 64000, sliding_window=1024)),
    "mixtral_4l": ("moe", decoder("mixtral", 8, 2048, 1024, 3584, 4, 16, 4, 32000)),
    "qwen2_moe_2l": ("moe", decoder("qwen2_moe", 4, 2048, 2048, 5632, 2, 16, 16, 32000, num_experts=32)),
    "vit_b": ("vision", hf("vit", 128, num_labels=1000)),
    "resnet50": ("vision", hf("resnet", 128, num_labels=1000)),
    "convnext_t": ("vision", hf("convnext", 96, num_labels=1000)),
    "bert": ("encoder", hf("bert", 32, 512)),
    "t5_small": ("encoder", hf("t5", 16, 512)),
    "decode_llama_1b": ("decode", decoder("llama", 1, 1024, 2048, 8192, 16, 32, 8, 128256, step="decode", **TIED)),
    "decode_llama_b32": ("decode", decoder("llama", 32, 2048, 4096, 14336, 6, 32, 8, 32000, step="decode")),
    "decode_llama_8b": ("decode", decoder("llama", 1, 4096, 4096, 14336, 12, 32, 8, 128256, step="decode", **LONG)),
    "decode_llama_b8": ("decode", decoder("llama", 8, 512, 1024, 4096, 24, 8, 4, 64000, step="decode")),
}

HELD_OUT = {
    "qwen3_8l": ("dense", decoder("qwen3", 2, 2048, 2048, 6144, 8, 16, 8, 151936, **TIED)),
    "phi3_3l": ("dense", decoder("phi3", 3, 3072, 3072, 8192, 3, 32, 32, 32064)),
    "pythia_6l": ("dense", encoder("gpt_neox", 6, 2048, 2048, 6, 8, vocab_size=50304)),
    "gemma3_6l": ("dense", decoder("gemma3_text", 1, 4096, 1152, 6912, 6, 4, 1, 262144, sliding_window=512)),
    "qwen3_moe_2l": ("moe", decoder("qwen3_moe", 4, 2048, 2048, 6144, 2, 32, 4, 32000, head_dim=128)),
    "olmoe_3l": ("moe", decoder("olmoe", 6, 2048, 2048, 1024, 3, 16, 16, 50304)),
    "beit_l_12l": ("vision", encoder("beit", 128, None, 1024, 12, 16, num_labels=1000)),
    "swin_t": ("vision", hf("swin", 192, num_labels=1000)),
    "roberta_l_12l": ("encoder", encoder("roberta", 24, 500, 1024, 12, 16)),
    "modernbert": ("encoder", hf("modernbert", 16, 1024)),
    "decode_qwen2": ("decode", decoder("qwen2", 4, 1024, 1536, 8960, 28, 12, 2, 151936, step="decode", **TIED)),
    "decode_mistral_b48": ("decode", decoder("mistral", 48, 3000, 5120, 14336, 6, 40, 8, 32768, step="decode")),
}

MODES = {
    "eager": ["pipeline=[workload,benchmark]"],
    "compiled": ["pipeline=[inductor,workload,compile,benchmark]"],
    "fused": ["pipeline=[inductor,workload,custom_ops,compile,benchmark]", "custom_ops=fused"],
}


def overrides_of(name):
    _, overrides = (FITTED | HELD_OUT)[name]
    return overrides if any(each.startswith("dtype=") for each in overrides) else [*overrides, "dtype=bf16"]


@cache
def recipe_of(name):
    return recipe_for(overrides_of(name))


def recipe_for(overrides):
    from runner.config.composer import Composer
    from runner.workloads.hf.recipe import HfRecipe
    from runner.workloads.recipe import BuildOptions

    composer = Composer(None)
    axes = composer.axes(overrides)
    plan = composer.plan(composer.compose([axis.override() for axis in axes]), axes)
    return HfRecipe(plan.stages["workload"], BuildOptions(plan.settings.dtype))
