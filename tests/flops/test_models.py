"""Hugging Face models at full size on meta, against closed forms and published figures."""

from functools import partial

import pytest
import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint

from runner.flops.work import ASSUMED_ROUTING, GUESSES
from runner.stages.flops import count, counting

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B["num_attention_heads"] = 64


def counted_step(model_class, config, inputs, device="meta", train=False, prepare=lambda model: None):
    with counting():
        with torch.device(device):
            model = model_class._from_config(config).train(train)
        prepare(model)
        moved = {name: each.to(device) if torch.is_tensor(each) else each for name, each in inputs.items()}
        with torch.set_grad_enabled(train):
            counted = count(lambda: model(**moved).loss.backward() if train else model(**moved))
    assert counted.uncounted == []
    assert set(counted.notes).isdisjoint(set(GUESSES) - {ASSUMED_ROUTING}) or model_class in WITH_LEARNED_BIAS
    # Some versions of transformers work out rotary angles as a product, which no published figure holds.
    angles = sum(flops for path, flops in counted.by_module.items() if "rotary" in path)
    counted.model, counted.full_square = counted.model - angles, counted.full_square - angles
    return counted


WITH_LEARNED_BIAS = (hf.T5ForConditionalGeneration, hf.SwinForImageClassification)


def text(length, **more):
    ids = torch.ones(1, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids, **more}


def image(side=224):
    return {"pixel_values": torch.zeros(1, 3, side, side), "labels": torch.zeros(1, dtype=torch.long)}


def causal(length):
    return length * (length + 1) // 2


def block(tokens, width, inner, pairs):
    """The multiply-adds of a classic transformer layer."""
    return tokens * (4 * width * width + 2 * width * inner) + 2 * pairs * width


def cross(queries, keys, width):
    return 2 * (queries + keys) * width * width + 2 * queries * keys * width


def test_resnet_50():
    """Torchvision gives 4.089 G multiply-adds."""
    config = hf.ResNetConfig(num_labels=1000)
    assert counted_step(hf.ResNetForImageClassification, config, image()).model == 8_178_368_512


def test_mobilenet_v2():
    config = hf.MobileNetV2Config(num_labels=1000)
    assert counted_step(hf.MobileNetV2ForImageClassification, config, image(), train=True).model == 1_782_969_600


def test_gpt2():
    """The full square is nanoGPT's figure."""
    counted = counted_step(hf.GPT2LMHeadModel, hf.GPT2Config(), text(1024), train=True)
    assert (counted.model, counted.full_square) == (817_019_486_208, 874_944_921_600)


@pytest.mark.parametrize("way", ["plain", "no cache", "a mask of ones", "checkpointed"])
def test_llama_8b(way):
    more = {"no cache": {"use_cache": False}, "a mask of ones": {"attention_mask": torch.ones(1, 4096).long()}}

    def prepare(model):
        if way == "checkpointed":
            for layer in model.model.layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    inputs = text(4096, **more.get("no cache" if way == "checkpointed" else way, {}))
    counted = counted_step(hf.LlamaForCausalLM, hf.LlamaConfig(**LLAMA_8B), inputs, train=True, prepare=prepare)
    assert (counted.model, counted.full_square) == (197_631_846_383_616, 210_822_764_691_456)
    assert (counted.hardware > 1.2 * counted.model) == (way == "checkpointed")


def test_llama_70b():
    counted = counted_step(hf.LlamaForCausalLM, hf.LlamaConfig(**LLAMA_70B), text(4096), train=True)
    assert counted.model == 1_774_060_937_674_752


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm", "eager"])
def test_mixtral(experts):
    config = hf.MixtralConfig(experts_implementation=experts)
    assert counted_step(hf.MixtralForCausalLM, config, text(4096), train=True).full_square == 339_697_553_375_232


def test_mistral_with_its_sliding_window():
    pairs = causal(4096) + 2048 * 4096
    weights = 32 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336) + 4096 * 32_000
    counted = counted_step(hf.MistralForCausalLM, hf.MistralConfig(), text(6144))
    assert counted.model == 2 * (6144 * weights + 32 * 2 * pairs * 4096)


def test_deepseek_v3_whose_values_are_narrower_than_its_keys():
    attention = 7168 * (1536 + 576) + 1536 * 128 * 192 + 512 * 128 * 256 + 128 * 128 * 7168
    experts = 7168 * 256 + (8 + 1) * 3 * 7168 * 2048
    weights = 61 * attention + 3 * 3 * 7168 * 18432 + 58 * experts + 7168 * 129_280
    assert round(weights / 1e9) == 37  # the active parameters that its report gives
    counted = counted_step(hf.DeepseekV3ForCausalLM, hf.DeepseekV3Config(), text(512))
    assert counted.model == 2 * (512 * weights + 61 * 128 * causal(512) * (192 + 128))


def test_bert_with_padding():
    inputs = text(128, attention_mask=(torch.arange(128) < 100)[None].long())
    counted = counted_step(hf.BertForMaskedLM, hf.BertConfig(), inputs, train=True)
    assert counted.model == 6 * (12 * block(128, 768, 3072, 128 * 100) + 128 * 768 * (768 + 30_522))


def test_vit():
    expected = 196 * 768 * 768 + 12 * block(197, 768, 3072, 197**2) + 768 * 1000
    assert round(expected / 1e9, 3) == 17.564  # torchvision's figure
    assert counted_step(hf.ViTForImageClassification, hf.ViTConfig(num_labels=1000), image()).model == 2 * expected


def test_convnext():
    stages = [(56, 96, 3), (28, 192, 3), (14, 384, 9), (7, 768, 3)]
    blocks = sum(depth * side**2 * width * (49 + 8 * width) for side, width, depth in stages)
    halvings = sum(side**2 * width * 2 * width for side, width, _ in stages[1:])
    expected = 56**2 * 96 * 48 + blocks + halvings + 768 * 1000
    assert round(expected / 1e9, 3) == 4.456  # torchvision's figure
    config = hf.ConvNextConfig(num_labels=1000)
    assert counted_step(hf.ConvNextForImageClassification, config, image()).model == 2 * expected


def test_swin():
    stages = [(56, 96, 2), (28, 192, 2), (14, 384, 6), (7, 768, 2)]
    blocks = sum(depth * block(side**2, width, 4 * width, side**2 * 49) for side, width, depth in stages)
    mergings = sum(side**2 * width * 2 * width for side, width, _ in stages[1:])
    expected = 56**2 * 96 * 48 + blocks + mergings + 768 * 1000
    assert round(expected / 1e9, 3) == 4.491  # torchvision's figure
    assert counted_step(hf.SwinForImageClassification, hf.SwinConfig(num_labels=1000), image()).model == 2 * expected


def test_t5():
    inputs = text(96) | {"labels": torch.ones(1, 32, dtype=torch.long)}
    layers = block(96, 512, 2048, 96**2) + block(32, 512, 2048, causal(32)) + cross(32, 96, 512)
    counted = counted_step(hf.T5ForConditionalGeneration, hf.T5Config(decoder_start_token_id=0), inputs, train=True)
    assert counted.model == 6 * (6 * layers + 32 * 512 * 32_128)


def test_whisper():
    inputs = {"input_features": torch.zeros(1, 80, 3000), "decoder_input_ids": torch.ones(1, 20, dtype=torch.long)}
    stem = 3000 * 384 * 80 * 3 + 1500 * 384 * 384 * 3
    layers = block(1500, 384, 1536, 1500**2) + block(20, 384, 1536, causal(20)) + cross(20, 1500, 384)
    counted = counted_step(hf.WhisperForConditionalGeneration, hf.WhisperConfig(), inputs)
    assert counted.model == 2 * (stem + 4 * layers + 20 * 384 * 51_865)


def test_wav2vec2():
    length, channels, expected = 16_000, 1, 0
    for taps, stride in [(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]:
        length = (length - taps) // stride + 1
        expected, channels = expected + length * 512 * channels * taps, 512
    positions = (length + 1) * 768 * (768 // 16) * 128
    expected += length * 768 * (512 + 32) + positions + 12 * block(length, 768, 3072, length**2)
    counted = counted_step(hf.Wav2Vec2ForCTC, hf.Wav2Vec2Config(), {"input_values": torch.zeros(1, 16_000)})
    assert counted.model == 2 * expected


def test_clip():
    inputs = {"input_ids": torch.ones(1, 77, dtype=torch.long), "pixel_values": torch.zeros(1, 3, 224, 224)}
    vision = 49 * 768 * 3 * 32 * 32 + 12 * block(50, 768, 3072, 50**2) + 768 * 512
    words = 12 * block(77, 512, 2048, causal(77)) + 512 * 512
    assert counted_step(hf.CLIPModel, hf.CLIPConfig(), inputs).model == 2 * (vision + words + 512)


SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 128}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("Llama", {}),
        ("Mistral", {"sliding_window": 8}),
        ("Mixtral", {"experts_implementation": "eager"}),
        ("Mixtral", {}),
    ],
)
def test_a_real_device_agrees_with_meta(device, family, more):
    model_class, config = getattr(hf, f"{family}ForCausalLM"), getattr(hf, f"{family}Config")(**SMALL, **more)
    inputs = text(32, attention_mask=(torch.arange(32) < 30)[None].long())
    real, meta = (counted_step(model_class, config, inputs, place, train=True) for place in (device, "meta"))
    assert (real.model, real.by_phase, real.by_module) == (meta.model, meta.by_phase, meta.by_module)
