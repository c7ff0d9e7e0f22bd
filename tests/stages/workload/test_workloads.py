import json

import pytest
import torch

from runner.errors import InputError, RunError
from runner.report.headline import describe_work
from runner.stages.workload import CallableWorkload, HfWorkload
from runner.workloads.hf.models import load_config
from runner.workloads.saved_inputs import SavedInputs
from tests.sample_code import LINEAR, PROBE

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": 99}
DECODER = {**TEXT, "num_key_value_heads": 1}
PAIR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2}
PAIR |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
VISION = {**LAYERS, "image_size": 32, "patch_size": 16}
FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER, 8),
    "mistral": ("MistralForCausalLM", {**DECODER, "sliding_window": 4}, 8),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}, 8),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 99}, 8),
    "bert": ("BertForMaskedLM", TEXT, 8),
    "roberta": ("RobertaForMaskedLM", {**TEXT, "max_position_embeddings": 18}, None),
    "t5": ("T5ForConditionalGeneration", {"d_model": 32, "d_ff": 48, "num_layers": 1, "vocab_size": 99}, 8),
    "bart": ("BartForConditionalGeneration", {**PAIR, "vocab_size": 99}, 8),
    "vit": ("ViTForImageClassification", VISION, None),
    "resnet": ("ResNetForImageClassification", {"depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 8}, None),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}, 8),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**PAIR, "max_source_positions": 8, "max_target_positions": 8},
        None,
    ),
    "wav2vec2": ("Wav2Vec2ForCTC", {**LAYERS, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}, 8000),
}
GENERATORS = ["llama", "mistral", "mixtral", "gpt2", "t5", "bart", "whisper"]


@pytest.fixture
def case_of(make_run, tmp_path):
    from runner.dtypes import DType

    def make(workload):
        run = make_run(dtype=DType("fp32", "float32", "fp32"))
        workload.run(run, tmp_path)
        return run.cases[0]

    return make


def family(name, step, **settings):
    _, config, seq = FAMILIES[name]
    return HfWorkload(model_type=name, config=config, batch=2, seq=seq, step=step, **settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_on_its_own_kind_of_input(case_of, name):
    with case_of(family(name, "train")).open("cpu", "reference") as instance:
        assert type(instance.module).__name__ == FAMILIES[name][0]
        before = [parameter.clone() for parameter in instance.parameters()]
        assert instance.step().isfinite()
        moved = [not torch.equal(old, new) for old, new in zip(before, instance.parameters(), strict=True)]
        assert sum(moved) > 0.8 * len(moved)


@pytest.mark.parametrize("name", GENERATORS)
def test_decode_gives_the_last_position_of_a_forward_pass_every_time(case_of, name):
    with case_of(family(name, "forward")).open("cpu", "reference") as instance:
        expected = instance.step().logits[:, -1:]
    case = case_of(family(name, "decode"))
    assert case.record.tokens == 2
    with case.open("cpu", "reference") as instance:
        for _ in range(3):
            torch.testing.assert_close(instance.step().logits, expected, rtol=1e-4, atol=1e-4)


def test_step_kinds_do_what_they_say(case_of):
    with case_of(family("llama", "forward")).open("cpu", "reference") as instance:
        assert not instance.step().logits.requires_grad
    with case_of(family("llama", "backward")).open("cpu", "reference") as instance:
        weight = instance.parameters()[0]
        before = weight.clone()
        instance.step()
        gradient = weight.grad.clone()
        instance.step()
        assert torch.equal(weight, before)
        assert torch.equal(weight.grad, gradient), "gradients must not pile up"


def test_the_seed_fixes_weights_and_inputs(make_run, tmp_path):
    def loss(seed):
        run = make_run(seed=seed)
        family("llama", "backward").run(run, tmp_path)
        with run.cases[0].open("cpu", "reference") as instance:
            return instance.step().item()

    assert loss(1) == loss(1) != loss(2)


@pytest.mark.parametrize("kind", ["hf", "callable"])
def test_checkpointing_runs_each_block_twice(case_of, kind):
    own = CallableWorkload(target="tests.sample_code:linear", step="backward", checkpointing=True)
    with case_of(family("llama", "backward", checkpointing=True) if kind == "hf" else own).open(
        "cpu", "reference"
    ) as instance:
        calls = []
        first = next(module for module in instance.module.modules() if isinstance(module, torch.nn.Linear))
        first.register_forward_pre_hook(lambda *_: calls.append(1))
        instance.step()
    assert len(calls) == 2


def test_the_attention_back_end_is_the_candidates_alone(case_of):
    case = case_of(family("llama", "forward", attention="eager"))
    with case.open("cpu", "reference") as reference:
        with case.transformed(reference, "candidate") as candidate:
            assert candidate.module.config._attn_implementation == "eager"
        assert reference.module.config._attn_implementation == "sdpa"


# Published parameter counts: the models' cards, and the papers of ViT and T5.
@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        ("llama_1b", 1.236),
        ("llama_8b", 8.030),
        ("llama_70b", 70.55),
        ("qwen_1_5b", 1.544),
        ("vit", 0.0866),
        ("t5", 0.223),
    ],
)
def test_presets_have_the_published_size(run_here, preset, billions):
    case = run_here(f"workload={preset}", "pipeline=[workload]").case
    assert case["size"]["parameters"] == pytest.approx(billions * 1e9, rel=1e-3)


def test_a_saved_config_can_lose_layers(case_of, tmp_path):
    folder = tmp_path / "我的 模型"
    folder.mkdir()
    config = {"model_type": "qwen2", **DECODER, "num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
    (folder / "config.json").write_text("\ufeff" + json.dumps(config), encoding="utf-8")
    case = case_of(HfWorkload(model=str(folder), config={"num_hidden_layers": 1}, seq=4))
    with case.open("cpu", "reference") as instance:
        assert len(instance.module.model.layers) == 1
        assert instance.step().isfinite()


@pytest.mark.parametrize("model_type", ["mamba2", "bamba", "doge", "qwen2_5_vl"])
def test_a_config_loads_as_transformers_saved_it(tmp_path, model_type):
    import transformers

    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert (
        load_config(HfWorkload(model=str(tmp_path))).to_dict()
        == transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    )


def test_a_field_that_only_the_model_reads_can_be_set(case_of):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    workload = HfWorkload(model_type="qwen3_moe", config={**DECODER, **experts, "head_dim": 24, "rope_theta": 500.0})
    with case_of(workload).open("meta", "reference") as instance:
        assert instance.module.model.layers[0].self_attn.q_proj.out_features == 2 * 24
        assert instance.module.config.rope_parameters["rope_theta"] == 500


@pytest.mark.parametrize("config", [{"torch_dtype": "float32"}, {"text_config": {"dtype": "float32"}}])
def test_the_dtype_is_the_runs_to_set(config):
    with pytest.raises(InputError, match="Use dtype=fp32"):
        HfWorkload(model_type="llava", config=config)


def test_a_saved_dtype_yields_to_the_runs(case_of, tmp_path):
    parts = {"text_config": {**DECODER, "dtype": "float16"}, "vision_config": {**VISION, "dtype": "float16"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "torch_dtype": "float16", **parts}))
    with case_of(HfWorkload(model=str(tmp_path))).open("meta", "reference") as instance:
        assert {weight.dtype for weight in instance.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("model_type", "text_only"), [("qwen2_5_vl", True), ("llava", True), ("clip", False), ("gpt2", False)]
)
def test_a_multimodal_model_that_gets_only_text_says_so(case_of, model_type, text_only):
    work = case_of(HfWorkload(model_type=model_type, seq=8)).recipe.describe()
    assert describe_work(work).endswith("inputs text only") == text_only


def test_a_recurrent_state_is_among_the_inputs_of_a_decode_step(case_of):
    config = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 99}
    with case_of(HfWorkload(model_type="mamba", config=config, seq=6, step="decode")).open("cpu", "reference") as step:
        saved = SavedInputs(step.inputs())
        first = step.step().logits
        saved.restore()
        assert torch.equal(step.step().logits, first) and not torch.equal(step.step().logits, first)


def test_pretrained_weights_are_the_saved_ones(case_of, tmp_path):
    with case_of(family("llama", "forward")).open("cpu", "reference") as instance:
        instance.module.lm_head.weight.data.fill_(0.5)
        instance.module.save_pretrained(tmp_path / "saved")
    with case_of(HfWorkload(model=str(tmp_path / "saved"), pretrained=True)).open("cpu", "reference") as instance:
        assert (instance.module.lm_head.weight == 0.5).all()


def test_a_models_own_code_runs_only_when_trusted(case_of, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map, **DECODER}))
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    with pytest.raises(InputError, match="trust_remote_code=true"):
        case_of(HfWorkload(model=str(tmp_path)))
    assert not (tmp_path / "ran").exists()
    with case_of(HfWorkload(model=str(tmp_path), trust_remote_code=True, seq=4)).open("cpu", "reference") as instance:
        assert type(instance.module).__name__ == "OwnForCausalLM"


@pytest.mark.parametrize(
    ("workload", "told"),
    [
        (HfWorkload(model_type="lama"), "Did you mean 'llama'"),
        (HfWorkload(model_type="llama", config={"num_hiden_layers": 1}), "workload.config.num_hidden_layers"),
        (HfWorkload(model_type="qwen3_moe", config={"head_dims": 8}), "Did you mean 'workload.config.head_dim'"),
        (HfWorkload(model_type="gpt2", config={"rope_theta": 8}), "Unknown field"),
        (HfWorkload(model_type="llama", config={"num_hidden_layers": 10**9}), "must be from 1 to 4,096"),
        (HfWorkload(model_type="llama", config={"hidden_size": -1}), "must be from 1"),
        (HfWorkload(model_type="llama", config=DECODER, attention="fast"), "fast"),
        (HfWorkload(model_type="bert", config=TEXT, seq=513), "past the 512 positions"),
        (HfWorkload(model_type="vit", config=VISION, seq=8), "no workload.seq"),
        (HfWorkload(model="./nowhere"), "no folder"),
        (CallableWorkload(target="tests.sample_code:linaer"), "Did you mean 'linear'"),
        (CallableWorkload(target="tests.sample_code:wrong_shape"), "must return"),
        (CallableWorkload(target="nowhere.py:build"), "no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_workload_is_named(case_of, workload, told):
    with pytest.raises(InputError, match=told):
        case_of(workload)


def test_an_unreachable_hub_is_one_message(case_of, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="hub cannot be reached"):
        case_of(HfWorkload(model="nobody/no-such-model"))


def test_a_functions_inputs_get_the_gradients(case_of):
    with case_of(CallableWorkload(target="tests.sample_code:product", step="backward")).open(
        "cpu", "reference"
    ) as instance:
        instance.step()
        left, right = instance.args
        torch.testing.assert_close(left.grad, right.sum(1).expand(4, 8))


def test_a_model_past_memory_is_refused_with_its_size(case_of):
    width = 1 << 20
    case = case_of(CallableWorkload(target="tests.sample_code:linear", step="train", arguments={"width": width}))
    gibibytes = 2 * width * width * 4 * 4 // 2**30  # two layers; fp32; weights, gradients and two moments
    with pytest.raises(RunError, match=f"at least {gibibytes:,}"), case.open("cpu", "reference"):
        pass


def test_activations_past_memory_fail_the_run_and_not_the_machine(run_here):
    outcome = run_here(*LINEAR, *PROBE, "probe.then=hog", "probe.after_changes=0")
    assert outcome.exit_status == 1
    assert "Out of memory" in outcome.result["error"]["message"]
