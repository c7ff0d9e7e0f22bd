from collections import Counter
from dataclasses import replace

import pytest
import torch

from runner.devices.cpu import Cpu
from runner.dtypes import DType
from runner.layout import Layout
from runner.parallel.alone import join_fake_group
from runner.parallel.meshes import Meshes
from runner.parallel.sharding import shard
from runner.predict import tracer
from runner.predict.job import Job
from runner.predict.kernels import Attention, Collective, Matmul
from runner.predict.step import Predictor, predict
from runner.timing.memory import peak_memory
from runner.undo import UndoLog
from tests.predict.models import (
    AMP,
    BATCH,
    FP32,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYER_WEIGHTS,
    LAYERS,
    LLAMA,
    MIXED,
    MLP,
    SEQ,
    VOCABULARY,
    WEIGHTS,
    callable_recipe,
    hf,
    own_training_step,
    preset,
)

TOKENS = BATCH * SEQ
MATMUL_WEIGHTS = LAYERS * (LAYER_WEIGHTS - 2 * HIDDEN) + VOCABULARY * HIDDEN
STEPS = ("generate", "prefill", "decode")
T5 = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 5, "num_decoder_layers": 5}


def kernels(recipe, job=None, soc="h200"):
    with Predictor(recipe, preset(soc)) as predictor:
        return predictor.kernels(job or Job())


def matmul_flops(found):
    flops = Counter()
    for kernel, count in found.items():
        flops[kernel.dtype] += count * kernel.flops * isinstance(kernel, Matmul)
    return flops


def memory(recipe, job=None, soc="h200"):
    with Predictor(recipe, preset(soc)) as predictor:
        return predictor.memory(job or Job()).picture.parts


@pytest.mark.parametrize(
    ("job", "soc"), [(Job(), "h200"), (Job(compiled=True, fused=True), "h200"), (Job(fused=True), "910b2")]
)
def test_a_step_multiplies_six_flops_a_weight_and_attends_once_each_way(job, soc):
    batch = 2**23 // HIDDEN // SEQ  # The fused layers take no smaller step.
    found = kernels(hf(batch=batch), job, soc)
    assert matmul_flops(found)["bf16"] == 6 * batch * SEQ * MATMUL_WEIGHTS
    attention = {(each.backward, each.causal, each.kv_heads): n for each, n in found.items() if type(each) is Attention}
    assert attention == {(False, True, KV_HEADS): LAYERS, (True, True, KV_HEADS): LAYERS}
    has_merged_projections = any(getattr(each, "n", 0) == HIDDEN + 2 * HIDDEN * KV_HEADS // HEADS for each in found)
    assert has_merged_projections == job.fused


@pytest.mark.parametrize(
    ("model_type", "config", "settings", "job"),
    [
        ("llama", LLAMA, {"checkpointing": True}, Job(Layout(8, tensor=2), compiled=True)),
        ("gemma2", LLAMA | {"head_dim": 16, "sliding_window": 32}, {}, Job()),
        ("t5", T5, {}, Job()),
        ("llama", LLAMA, {"step": "decode"}, Job()),
    ],
)
def test_leaving_twin_blocks_out_changes_nothing(monkeypatch, model_type, config, settings, job):
    def outcome():
        with Predictor(hf(model_type, config, **settings), preset()) as predictor:
            segments = {place.segment for place in predictor.traced(job).places}
            return predictor.predict(job), len(segments)

    thinned, few = outcome()
    monkeypatch.setattr(tracer, "thin", lambda *_: [])
    whole, many = outcome()
    assert few < many
    assert thinned.seconds == pytest.approx(whole.seconds, rel=1e-3)
    assert thinned.peak_memory == pytest.approx(whole.peak_memory, rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (None, {"accumulation": 2}),
        (Layout(4, one_rank=True), {"checkpointing": True, "batch": 1}),
        (Layout(4, tensor=2, one_rank=True), {"accumulation": 2}),
    ],
)
def test_the_peak_is_that_of_a_real_step(layout, settings):
    """The CPU's allocator is the witness. It has no workspaces, and its attention is fused as the Ascend's is."""
    recipe = hf(config=LLAMA | {"num_hidden_layers": 5}, dtype=FP32, layout=layout, **settings)
    predicted = sum(memory(recipe, Job(layout or Layout()), "910b2").values())
    with UndoLog() as undo:
        instance = recipe.build("cpu", undo)
        if layout:
            join_fake_group(layout.ranks, undo)
            shard(instance, Meshes(layout, "cpu"))
        instance.step()
        instance.drop_gradients()
        assert predicted == pytest.approx(peak_memory(Cpu(), instance.step, instance), rel=0.02)


def test_compiled_code_keeps_what_torchs_partitioner_keeps():
    recipe = hf(config=LLAMA | {"num_hidden_layers": 3}, step="backward")
    with Predictor(recipe, preset()) as predictor:
        eager, compiled = (predictor.traced(Job(compiled=each)).places for each in (False, True))
    with UndoLog() as undo:
        instance, saved = recipe.build("cpu", undo), {}
        layer, x = instance.module.model.layers[1], torch.randn(BATCH, SEQ, HIDDEN).bfloat16().requires_grad_()
        tables = instance.module.model.rotary_emb(x, torch.arange(SEQ)[None])

        def keep(tensor):
            saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            torch.compile(layer, backend="aot_eager_decomp_partition")(x, position_embeddings=tables)
        for shared in (*layer.parameters(), *tables):
            saved.pop(shared.untyped_storage(), None)
    ours = [sum(next(place for place in each if place.unit == 2).segment.first.kept) for each in (eager, compiled)]
    assert ours[1] == pytest.approx(sum(saved.values()), rel=0.01)
    assert ours[0] > 1.3 * ours[1]


def test_autocast_holds_in_a_recomputation_too():
    flops = matmul_flops(kernels(hf(dtype=AMP, checkpointing=True)))
    # The recomputation stops before each layer's last matmul, whose result nothing saves.
    again = 2 * TOKENS * LAYERS * (LAYER_WEIGHTS - 2 * HIDDEN - HIDDEN * MLP)
    assert flops["bf16"] == pytest.approx(6 * TOKENS * MATMUL_WEIGHTS + again, rel=1e-5)


def test_fp32_attention_with_shared_keys_has_a_kernel_only_on_ascend():
    fused = [any(type(each) is Attention for each in kernels(hf(dtype=FP32), soc=soc)) for soc in ("h200", "910b2")]
    assert fused == [False, True]


def test_a_users_own_step_with_its_autocast_optimizer_and_logging():
    recipe = callable_recipe(own_training_step, dtype=replace(FP32, explicit=False))
    found, weights = kernels(recipe), 2 * 256 * 512
    # The input needs no gradient.
    assert matmul_flops(found)["bf16"] == 2 * 64 * (3 * weights - 256 * 512)
    assert any(getattr(each, "operator", "").startswith("_foreach") for each in found)
    assert memory(recipe)["optimizer"] == 2 * 4 * (weights + 512 + 256)
    assert not torch.is_autocast_enabled("cpu")


def test_tensor_parallelism_sends_each_activation_four_times_a_layer_each_way():
    with Predictor(hf(), preset()) as predictor:
        places = predictor.traced(Job(Layout(4, tensor=4))).places
    sent = Counter(each for place in places for call in place.segment.calls for each in call.kernels)
    for kind in ("all_gather", "reduce_scatter"):
        assert sent[Collective(kind, 2 * TOKENS * HIDDEN, 4)] == 4 * LAYERS


@pytest.mark.parametrize(("job", "bytes_a_weight"), [(Job(), 14), (Job(Layout(4)), 3), (Job(Layout(8, 2)), 3)])
def test_master_weights_and_moments_are_sharded(job, bytes_a_weight):
    parts = memory(hf(dtype=MIXED), job)
    assert parts["weights"] + parts["optimizer"] == pytest.approx(bytes_a_weight * WEIGHTS, rel=0.02)


def test_a_pipelines_bubble_and_its_activations_in_flight():
    recipe = hf(config=LLAMA | {"vocab_size": 8, "num_hidden_layers": 48}, batch=512, step="backward")
    with Predictor(recipe, preset()) as predictor:
        alone = predictor.predict(Job())
        plain, interleaved = (
            predictor.predict(Job(Layout(4, pipeline=4), accumulation=12, virtual_stages=chunks)) for chunks in (1, 2)
        )
    # Narayanan et al. (2021): (stages - 1) / micro-batches of the ideal time, over the chunks of a stage.
    for prediction, chunks in ((plain, 1), (interleaved, 2)):
        bubble = prediction.split["pipeline_bubble"]
        assert bubble / (prediction.seconds - bubble) == pytest.approx(3 / 12 / chunks, rel=0.1)
    # The first stage holds four micro-batches of a quarter of the layers.
    assert plain.memory.parts["activations"] == pytest.approx(alone.memory.parts["activations"], rel=0.1)


def test_the_largest_batch_fits_and_the_next_does_not():
    largest = predict(hf(seq=4096), preset("910b4")).largest_batch
    assert largest > BATCH
    with Predictor(hf(seq=4096), preset("910b4")) as predictor:
        assert [predictor.predict(Job(batch=largest + more)).fits for more in (0, 1)] == [True, False]


def test_a_request_is_its_prefill_and_its_decode_steps_on_a_static_cache():
    job, cache = Job(compiled=True), 2 * 2 * LAYERS * TOKENS * HIDDEN * KV_HEADS // HEADS
    request, prefill, decode = (predict(hf(step=step, new_tokens=5), preset(), job) for step in STEPS)
    assert request.first_token_seconds == prefill.seconds
    assert request.seconds == pytest.approx(prefill.seconds + 4 * decode.seconds, rel=0.01)
    assert decode.memory.parts["cache"] == pytest.approx(cache, rel=0.02)
    assert decode.memory.parts["temporary"] < cache / 10 < memory(hf(step="decode"))["temporary"]


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_server_divides_the_weights_and_the_cache_and_sums_twice_a_layer(model_type):
    recipe, job = hf(model_type, step="decode", dtype=DType("w8")), Job(Layout(8, tensor=4), compiled=True, served=True)
    with Predictor(recipe, preset()) as predictor:
        whole, part = predictor.memory(Job(compiled=True)).picture.parts, predictor.memory(job).picture.parts
        calls = [call for place in predictor.traced(job).places for call in place.segment.calls]
    table = 2 * VOCABULARY * HIDDEN
    assert part["weights"] - table == pytest.approx((whole["weights"] - table) / 4, rel=0.1)
    assert part["cache"] == pytest.approx(whole["cache"] / 4, rel=0.02)
    assert sum(Collective("all_reduce", 2 * BATCH * HIDDEN, 4) in call.kernels for call in calls) == 2 * LAYERS


def test_a_block_that_is_replayed_as_a_graph_gives_its_activations_memory_only_to_its_gradients():
    recipe, job = hf(config=LLAMA | {"vocab_size": 2**17}, batch=1), Job(compiled=True, fused=True)
    assert "activations" not in memory(recipe, replace(job, replays_blocks=False))
    # This block's gradients are nearly as large, so less is left than the two tensors that its MLP saves.
    assert 0 < memory(recipe, job)["activations"] < LAYERS * 2 * SEQ * 2 * MLP
