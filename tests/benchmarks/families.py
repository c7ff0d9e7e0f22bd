"""The models of the families benchmark, with random weights and one batch each."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
LLAMA_1B = {**LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}


class DiTBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(functional.silu(condition)).chunk(6, -1)
        normed = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        projected = (each(normed) for each in (self.query, self.key, self.value))
        heads = [each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected]
        x = x + gate * self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(functional.layer_norm(x, x.shape[-1:]) * (1 + mlp_scale) + mlp_shift)


class DiT(nn.Module):
    """DiT-XL/2 on latents of 4 x 32 x 32. It returns its loss."""

    def __init__(self, layers, width=1152, heads=16):
        super().__init__()
        self.patches, self.positions = nn.Linear(16, width), nn.Parameter(torch.randn(256, width) * 0.02)
        self.steps, self.classes = nn.Embedding(1000, width), nn.Embedding(1000, width)
        self.blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 16)

    def forward(self, latents, noise, step, label):
        x, condition = self.patches(latents) + self.positions, (self.steps(step) + self.classes(label))[:, None]
        for block in self.blocks:
            x = block(x, condition)
        return {"loss": functional.mse_loss(self.head(self.norm(x)).float(), noise.float())}


def dit(layers):
    latents, noise = torch.randn(2, 32, 256, 16, dtype=torch.bfloat16)
    step, label = torch.randint(1000, (2, 32))
    return DiT(layers), {"latents": latents, "noise": noise, "step": step, "label": label}


def from_config(task, model_type, dtype=torch.bfloat16, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **settings)
    config.use_cache = False
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)


def text(model_type, shape, layers, task="CausalLM", **settings):
    model = from_config(task, model_type, num_hidden_layers=layers, **settings)
    ids = torch.randint(2, model.config.vocab_size, shape)
    return model, {"input_ids": ids, "labels": ids}


def t5(layers):
    sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "decoder_start_token_id": 0}
    return text("t5", (16, 512), layers, "Seq2SeqLM", num_decoder_layers=layers, **sizes)


def vision(model_type, layers, **settings):
    settings = {"num_hidden_layers": layers, "num_labels": 1000, **settings}
    # In bf16, an older torch's trunc_normal_ sets 0.2% of the weights to -2.
    model = from_config("ImageClassification", model_type, torch.float32, **settings)
    images = torch.randn(128, 3, 224, 224, dtype=torch.bfloat16)
    return model.bfloat16(), {"pixel_values": images, "labels": torch.randint(1000, (128,))}


def siglip(layers):
    return vision("siglip", layers, vision_config={"num_hidden_layers": layers, "vision_use_head": False})


def lora(layers):
    from peft import LoraConfig, get_peft_model

    model, inputs = text("llama", (4, 2048), layers, **LLAMA_1B)
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")), inputs


def whisper(layers):
    sides = {"layers": layers, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    model = from_config("SpeechSeq2Seq", "whisper", d_model=768, **sizes)
    audio = torch.randn(16, 80, 3000, dtype=torch.bfloat16)
    return model, {"input_features": audio, "labels": torch.randint(2, 50000, (16, 256))}


def sized(hidden, intermediate, heads, key_heads, vocabulary, **more):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    return dict(zip(names, (hidden, intermediate, heads, key_heads, vocabulary), strict=True)) | more


QWEN3 = sized(2048, 6144, 16, 8, 151936, head_dim=128, tie_word_embeddings=True)
GEMMA3 = sized(1152, 6912, 4, 1, 262144, head_dim=256, sliding_window=512)
MIXTRAL = sized(1024, 3584, 16, 4, 32000, num_local_experts=8, num_experts_per_tok=2)
QWEN3_MOE = sized(2048, 6144, 32, 4, 151936, head_dim=128, moe_intermediate_size=768, num_experts=128)
PYTHIA = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 50304}

FAMILIES = {
    "llama_1b": (16, partial(text, "llama", (4, 4096), **LLAMA_1B)),
    "llama_8b_8l": (8, partial(text, "llama", (2, 4096), hidden_size=4096, intermediate_size=14336, **LLAMA)),
    "qwen3_1_7b": (28, partial(text, "qwen3", (4, 2048), **QWEN3)),
    "lora": (16, lora),
    "vit": (12, partial(vision, "vit")),
    "bert": (12, partial(text, "bert", (64, 512), task="MaskedLM")),
    "dit": (28, dit),
    "gpt2": (12, partial(text, "gpt2", (16, 1024))),
    "gemma3_1b": (26, partial(text, "gemma3_text", (2, 4096), **GEMMA3)),
    "mixtral_small": (12, partial(text, "mixtral", (4, 2048), **MIXTRAL)),
    "qwen3_moe_4l": (4, partial(text, "qwen3_moe", (4, 2048), num_experts_per_tok=8, norm_topk_prob=True, **QWEN3_MOE)),
    "t5": (12, t5),
    "whisper": (12, whisper),
    "modernbert": (22, partial(text, "modernbert", (16, 2048), task="MaskedLM")),
    "pythia_410m": (24, partial(text, "gpt_neox", (8, 2048), **PYTHIA)),
    "dinov2": (12, partial(vision, "dinov2")),
    "siglip": (12, siglip),
    # No kernel or rewrite was tuned on these two.
    "olmoe_4l": (4, partial(text, "olmoe", (4, 2048), intermediate_size=1024)),
    "starcoder2_8l": (8, partial(text, "starcoder2", (4, 2048))),
}
"""The number of layers, and what builds the model and its inputs from that number."""


def build(name, device, layers=None):
    depth, make = FAMILIES[name]
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = make(layers or depth)
    return model.to(torch.bfloat16).train(), inputs


def blocks_of(model):
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inner = {id(each) for blocks in lists for block in blocks for each in block.modules()}
    return [block for blocks in lists if id(blocks) not in inner for block in blocks]
