import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.qwen3 import modeling_qwen3

from runner.errors import InputError
from runner.optimize.decoding import loop, merging, operators
from runner.optimize.decoding.decoder import open_decoder, why_no_decoder
from runner.optimize.decoding.generation import generate, sample
from runner.optimize.decoding.structure import read_stack
from runner.undo import UndoLog
from tests.optimize.decoding.models import FAMILIES, SIZES, errors_against, left_padded, quantise, randomised, tiny

ROUNDING = 1e-5


@pytest.fixture
def undo():
    with UndoLog() as log:
        yield log


@pytest.mark.parametrize("family", [*FAMILIES, "ministral"])
@pytest.mark.parametrize("lengths", [[9], [13, 1, 4]])
def test_our_loop_gives_the_models_logits(family, lengths, undo, monkeypatch):
    """The prompts are longer and shorter than the window, and the steps take the short ones past it."""
    monkeypatch.setattr(loop, "PROMPT_TOKENS_AT_ONCE", 26)
    monkeypatch.setattr(operators, "LEAST_QUERY_BLOCK", 1)
    model = tiny(family)
    decoder = open_decoder(model, len(lengths), 20, undo)
    assert (decoder.path, decoder.reason) == ("torch", None)
    assert errors_against(model, decoder, lengths, 7).max() < ROUNDING


def test_a_copy_of_a_family_is_known_by_its_code(undo, tmp_path, monkeypatch):
    """As in a model's own repository. One changed line then makes it another family."""
    source = Path(modeling_qwen3.__file__).read_text().replace("from ...", "from transformers.")
    source = source.replace("from .conf", "from transformers.models.qwen3.conf")
    source = re.sub(r"Qwen3(?!Config)", "Mine", source).replace("@auto_docstring", "")
    (tmp_path / "same.py").write_text(source)
    (tmp_path / "other.py").write_text(source.replace("residual + hidden_states", "residual + 1.001 * hidden_states"))
    monkeypatch.syspath_prepend(tmp_path)
    for name, path in (("same", "torch"), ("other", "static_cache")):
        model = randomised(import_module(name).MineForCausalLM(tiny("qwen3").config))
        decoder = open_decoder(model, 1, 8, undo)
        assert decoder.path == path and errors_against(model, decoder, [4], 2).max() < ROUNDING


def test_the_text_of_a_gemma_with_eyes(undo):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=SIZES | FAMILIES["gemma3_text"], vision_config=vision)
    model = randomised(AutoModelForCausalLM.from_config(config))
    decoder = open_decoder(model, 2, 20, undo)
    assert decoder.path == "torch"
    assert errors_against(model, decoder, [8, 3], 4).max() < ROUNDING


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("granite", {"residual_multiplier": 0.5}, "no known model family"),
        ("gemma2", {"sliding_window": 5}, "no known model family"),
        ("ernie4_5", {}, "apply_rotary_pos_emb"),
        ("gpt2", {}, "no known model family"),
        ("llama", {"hidden_act": "relu"}, "its activation is ReLU"),
        ("phi3", {"partial_rotary_factor": 0.5}, "only a part of each head"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
    ],
)
def test_others_run_on_the_static_cache_and_say_why(family, changes, reason, undo):
    model = tiny(family, **changes)
    decoder = open_decoder(model, 2, 20, undo)
    assert decoder.path == "static_cache" and reason in decoder.reason
    assert errors_against(model, decoder, [9, 4], 4).max() < ROUNDING


def test_a_hook_is_not_bypassed(undo):
    model = tiny("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 1.01 * output)
    decoder = open_decoder(model, 1, 20, undo)
    assert decoder.reason == "model.layers.1.mlp has hooks or a replaced forward"
    assert errors_against(model, decoder, [5], 2).max() < ROUNDING


def test_wrong_operators_are_caught_at_first_use(undo, monkeypatch):
    monkeypatch.setattr(operators.Operators, "rotate", lambda self, heads, cos, sin: heads)
    decoder = open_decoder(tiny("llama"), 1, 20, undo)
    assert decoder.path == "static_cache" and "differ from the model's own" in decoder.reason


def test_a_model_with_no_cache_of_keys_is_refused(undo):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 1, "vocab_size": 8}
    t5 = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **sizes))
    assert why_no_decoder(tiny("granite")) is None
    assert "Mamba" in why_no_decoder(tiny("mamba"))
    with pytest.raises(InputError, match="not a decoder-only language model"):
        open_decoder(t5, 1, 8, undo)


@pytest.mark.parametrize("name", ["w8", "w4"])
def test_quantised_weights(name, undo):
    model = quantise(tiny("qwen3_moe"), name)
    decoder = open_decoder(model, 2, 20, undo)
    assert decoder.path == "torch"
    assert errors_against(model, decoder, [6, 3], 3).max() < ROUNDING


@pytest.mark.parametrize("family", ["mistral", "granite"])
def test_a_step_can_be_taken_back(family, undo):
    decoder, (ids, mask) = open_decoder(tiny(family), 2, 10, undo), left_padded([9, 6])
    decoder.prefill(ids, mask)
    first = decoder.step(ids[:, -1]).clone()
    for tokens in (ids[:, -2], ids[:, -1]):
        decoder.rewind()
        decoder.rewind()
        last = decoder.step(tokens)
    assert torch.equal(first, last)
    with pytest.raises(InputError, match="1 to 10 tokens, not 2 of 11"):
        decoder.step(ids[:, -1])


def test_a_window_bounds_its_layers_cache(undo):
    """One key head of 16 numbers, keys and values, in fp32."""
    assert open_decoder(tiny("gemma3_text"), 3, 100, undo).cache_bytes == 3 * (5 + 100) * 16 * 2 * 4


def test_padding_on_the_right_is_refused(undo):
    ids, mask = left_padded([4, 2])
    with pytest.raises(InputError, match="only on its left"):
        open_decoder(tiny("llama"), 2, 8, undo).prefill(ids, mask.flip(1))


def test_merged_weights_are_one_matrix_and_no_copy(monkeypatch):
    monkeypatch.setattr(merging, "MERGING_DEVICES", ("cpu",))
    model = tiny("llama")
    linears = read_stack(model).layers[0].attention.inputs
    before = torch.cat([linear.weight.detach() for linear in linears])
    with UndoLog() as undo:
        open_decoder(model, 1, 8, undo)
        merged = merging.merged_weight(linears)
        assert torch.equal(merged, before)
        assert merged.data_ptr() == linears[0].weight.data_ptr()
        assert merging.merged_weight(linears[::-1]) is None
    assert merging.merged_weight(linears) is None
    assert torch.equal(torch.cat([linear.weight for linear in linears]), before)


def test_a_request_gives_the_models_tokens_and_their_times(undo):
    model, (ids, mask) = tiny("qwen3"), left_padded([7, 3])
    tokens, seconds = generate(open_decoder(model, 2, 12, undo), ids, 6, temperature=0, attention_mask=mask)
    assert torch.equal(tokens, model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False)[:, 7:])
    assert len(seconds) == 6 and seconds[0] > 0 and seconds == sorted(set(seconds))


@pytest.mark.parametrize(("top_k", "odds"), [(0, [1, 16, 4, 9]), (2, [0, 16, 0, 9])])
def test_sampling_follows_the_softmax(top_k, odds):
    torch.manual_seed(0)
    drawn = sample(torch.tensor([1.0, 4, 2, 3]).log().expand(20_000, 4), 0.5, top_k)
    torch.testing.assert_close(drawn.bincount(minlength=4) / 20_000, torch.tensor(odds) / sum(odds), rtol=0, atol=0.01)
