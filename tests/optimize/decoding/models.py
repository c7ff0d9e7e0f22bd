"""Tiny models whose every weight matters, and a comparison of a decoder with the model's own forward."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runner.formats import RUNNABLE
from runner.optimize.quantise import convert

SIZES = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 101, "max_position_embeddings": 4096,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    "tie_word_embeddings": False,  # a random model that is tied repeats its last token for ever
}  # fmt: skip
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"head_dim": 24, "num_attention_heads": 6},
    "gemma3_text": {"final_logit_softcapping": 3.0, "num_key_value_heads": 1, **MIXED},
    "phi3": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
}


def tiny(family, device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return randomised(AutoModelForCausalLM.from_config(config)).to(device, dtype)


def randomised(model):
    """transformers starts norms at 1 and biases at 0, and its small weights make attention uniform."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.3 if weight.dim() == 1 else weight.shape[-1] ** -0.5))
    return model.eval()


def quantise(model, name):
    for module in list(model.modules()):
        names = ["weight"] if type(module) is torch.nn.Linear else ["gate_up_proj", "down_proj"]
        for each in names:
            if isinstance(weight := getattr(module, each, None), torch.nn.Parameter):
                convert(module, each, RUNNABLE[name].for_rows(weight.shape[-1]))
    return model


def left_padded(lengths, device="cpu", classes=101):
    ids = torch.randint(2, classes, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return (ids * mask).to(device), mask.long().to(device)


@torch.no_grad()
def errors_against(model, decoder, lengths, steps):
    """The relative error of each logit row of a prefill and some steps. The model sees each sequence alone, whole."""
    ids, mask = left_padded([length + steps for length in lengths], model.device)
    width = max(lengths)
    found = [decoder.prefill(ids[:, :width], mask[:, :width]).clone()]
    found += [decoder.step(tokens).clone() for tokens in ids[:, width:].T]
    wanted = [
        model(row[None, width - length :]).logits[0, -steps - 1 :] for row, length in zip(ids, lengths, strict=True)
    ]
    ours, theirs = torch.stack(found, 1).float(), torch.stack(wanted).float()
    return (ours - theirs).norm(dim=2) / theirs.norm(dim=2)
