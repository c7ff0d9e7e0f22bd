"""`model.generate` after `optimize`, beside the same call on a plain copy."""

import copy
import pickle
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LogitsProcessorList

from runner import api
from runner.optimize.decoding import kept
from runner.optimize.decoding.hf_generate import CACHE_FIELD
from tests.optimize.decoding.models import left_padded, tiny

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)]
FAST = {"cpu": "torch", "cuda": "triton", "npu": "torch_npu"}


def pair(family, device="cpu"):
    plain = tiny(family, device)
    return plain, api.optimize(copy.deepcopy(plain), quiet=True)


shared_pair = cache(pair)


def last_call(model):
    fast = api.optimization_of(model).generate
    return fast.path, fast.reason


def both(models, lengths=(9, 4, 1), **settings):
    ids, mask = left_padded(lengths, models[0].device)
    outputs = []
    for model in models:
        torch.manual_seed(3)
        outputs.append(model.generate(ids, **{"attention_mask": mask, "max_new_tokens": 12} | settings))
    return outputs


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def forbid_even(ids, scores):
    return scores.index_fill(1, torch.arange(0, scores.shape[1], 2, device=scores.device), -torch.inf)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 1},
        {"eos_token_id": list(range(2, 25)), "max_new_tokens": 60},
        {"eos_token_id": list(range(2, 80)), "min_new_tokens": 3},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5], [7, 8]]},
        {"logits_processor": LogitsProcessorList([forbid_even])},
        {"generation_config": GenerationConfig(do_sample=True, min_p=0.1, pad_token_id=0)},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 10, len(ids) + 20]},
    ],
)
def test_the_tokens_are_those_of_transformers(settings, device):
    models = shared_pair("gemma3_text", device)
    assert torch.equal(*both(models, **settings))
    assert last_call(models[1]) == (FAST[device], None)


def test_several_samples_of_each_prompt():
    models = shared_pair("mixtral")
    assert torch.equal(*both(models, do_sample=True, num_return_sequences=2))
    assert last_call(models[1]) == ("torch", None)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"prompt_lookup_num_tokens": 2, "lengths": [6]}, "assisted_generation"),
        ({"position_ids": torch.arange(9).expand(3, 9) * 2}, "position_ids"),
        ({"attention_mask": left_padded([9, 4, 1])[1].flip(1)}, "not on its left"),
    ],
)
def test_what_is_not_covered_goes_to_the_models_own_code(settings, reason):
    models = shared_pair("llama")
    assert torch.equal(*both(models, **settings))
    assert last_call(models[1])[0] == "model" and reason in last_call(models[1])[1]
    assert any(reason in each.reason for each in api.optimization_of(models[1]).passed_over)


def test_a_mistyped_setting_gets_the_error_of_transformers():
    with pytest.raises(ValueError, match="max_tokens"):
        shared_pair("llama")[1].generate(torch.ones(1, 2, dtype=torch.long), max_tokens=3)


@pytest.mark.parametrize("device", DEVICES)
def test_scores_a_stream_and_a_cache_to_go_on_from(device):
    models, streamers = shared_pair("gemma3_text", device), [Streamer(), Streamer()]
    full = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "repetition_penalty": 1.3}
    full["eos_token_id"] = list(range(2, 25))
    theirs, ours = (both([model], streamer=each, **full)[0] for model, each in zip(models, streamers, strict=True))
    assert last_call(models[1]) == (FAST[device], None) and streamers[0].seen == streamers[1].seen
    torch.testing.assert_close((ours.scores, ours.logits), (theirs.scores, theirs.logits), rtol=1e-4, atol=1e-4)
    mask = torch.nn.functional.pad(left_padded([9, 4, 1], device)[1], (0, ours.sequences.shape[1] - 9), value=1)
    logits = [
        models[0](each.sequences[:, -1:], attention_mask=mask, **{CACHE_FIELD: each[CACHE_FIELD]}).logits
        for each in (ours, theirs)
    ]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_the_cache_grows_with_a_long_answer(device, monkeypatch):
    monkeypatch.setattr(kept, "FIRST_NEW_TOKENS", 2)
    monkeypatch.setattr(kept, "CAPACITY_STEP", 1)
    assert torch.equal(*both(pair("gemma3_text", device), max_new_tokens=40))


@pytest.mark.parametrize("device", DEVICES)
def test_changes_between_calls_are_honoured(device):
    def train(model):
        for weight in model.parameters():
            weight.data.mul_(1.5)

    def replace(model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))

    def hook(model):
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)

    models = pair("gemma3_text", device)
    with torch.inference_mode():
        before = both(models)[1]
    for change in (train, replace, hook):
        for model in models:
            change(model)
        theirs, ours = both(models)
        assert torch.equal(theirs, ours) and not torch.equal(ours, before)
        assert last_call(models[1])[0] == ("model" if change is hook else FAST[device])
        before = ours


@pytest.mark.parametrize("device", DEVICES)
def test_lora_adapters_can_be_switched_off(device):
    peft = pytest.importorskip("peft")
    plain = peft.get_peft_model(tiny("llama", device), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    models = [plain.eval(), api.optimize(copy.deepcopy(plain), quiet=True)]
    adapted = both(models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        bare = both(models)
    assert torch.equal(*adapted) and torch.equal(*bare) and not torch.equal(adapted[1], bare[1])
    assert last_call(models[1]) == (FAST[device], None)


@pytest.mark.parametrize("device", DEVICES)
def test_another_family(device):
    models = pair("granite", device)
    assert torch.equal(*both(models))
    assert last_call(models[1])[0] == ("model" if device == "cpu" else "static_cache")


def test_training_frees_the_cache_and_its_weights_are_used():
    plain = tiny("qwen3")
    models = plain, api.optimize(copy.deepcopy(plain), backend="eager", quiet=True)
    before, (ids, _) = both(models)[1], left_padded([8])
    for model in models:
        model.train()(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert api.optimization_of(models[1]).generate.kept._decoder is None
    theirs, ours = both(models)
    assert torch.equal(theirs, ours) and not torch.equal(ours, before)
    assert last_call(models[1]) == ("torch", None)


def test_a_call_during_another_has_its_own_cache():
    models, inner = shared_pair("llama"), []

    def generate_inside(ids, scores):
        inner.append(models[1].generate(ids[:1], max_new_tokens=1))
        return scores

    assert torch.equal(*both(models, logits_processor=LogitsProcessorList([generate_inside]), max_new_tokens=3))
    assert all(torch.equal(*pair) for pair in zip(inner[:3], inner[3:], strict=True))


def test_copies_and_undo_have_the_plain_method():
    plain, model = pair("llama")
    both([model])
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    api.optimization_of(model).undo()
    for each in (*copies, model):
        assert "generate" not in vars(each) and torch.equal(*both([plain, each]))


def test_greedy_text_on_real_weights_is_the_plain_models():
    try:
        model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL, padding_side="left")
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")
    chats = [[{"role": "user", "content": text}] for text in ("What is 2 + 2?", "Name three rivers in Asia, please.")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = {"max_new_tokens": 16, "do_sample": False, "stop_strings": ["classic"], "tokenizer": tokenizer}
    theirs = model.generate(**inputs, **settings)
    assert torch.equal(api.optimize(model, quiet=True).generate(**inputs, **settings), theirs)
    assert last_call(model) == ("torch", None)
    assert tokenizer.decode(theirs[0], skip_special_tokens=True).endswith("classic")
