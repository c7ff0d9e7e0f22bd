import itertools
import re
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.dtypes import DType
from runner.errors import ImpossibleError, InputError
from runner.launch import exit_status
from runner.layout import Layout, Share
from runner.parallel.alone import join_fake_group, traced_rank
from runner.parallel.meshes import Meshes
from runner.parallel.sharding import shard
from runner.parallel.structure import structure_of
from runner.results.merge import merge_ranks
from runner.results.result import Error, Result
from runner.tensors import local_part
from runner.torch_private import collectives
from runner.undo import UndoLog
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.recipe import BuildOptions
from tests.parallel.ranks import EXPERTS, SMALL
from tests.sample_code import LINEAR
from tests.test_main_job import llama_step_flops

TIMED = ("benchmark.warmup=1", "benchmark.iters=2", "benchmark.metrics=[latency,tokens_per_second]")
TINY_FLOPS = llama_step_flops(
    batch=2, seq=64, hidden=128, feed_forward=256, layers=2, heads=4, kv_heads=2, vocabulary=512
)
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def near(flops):
    """Some releases of transformers make the rotary angles with a matmul."""
    return pytest.approx(flops, rel=1e-4)


def recipe_of(layout, model_type="llama", config=SMALL, rank=0, dtype=None, **settings):
    model = HfModel(model_type=model_type, config=config, **{"seq": 16} | settings)
    return HfRecipe(model, BuildOptions(dtype or DType(), layout=layout, rank=rank))


def test_a_job_is_counted_once_and_its_communication_is_given_by_dimension(run_command):
    layout = ("distributed.ranks=4", "distributed.tensor=2", "distributed.replicas=2", "workload.accumulation=3")
    outcome = run_command("device=cpu", "pipeline=[workload,flops,benchmark]", *layout, *TIMED)
    assert outcome.exit_status == 0, outcome.output
    case = outcome.case
    assert outcome.result["teardown"]["leaks"] == []
    assert (case["tokens"], case["flops"]["model"]) == (2 * 3 * 2 * 64, near(2 * 3 * TINY_FLOPS))
    rows = {(row["dimension"], row["name"]): row for row in case["profile"]["collectives"]}
    # Attention and the MLP of 2 layers, forward and backward, 3 times, each on the bf16 states of 2 x 64 tokens.
    for name in ("all_gather", "reduce_scatter"):
        assert (rows["tensor", name]["calls"], rows["tensor", name]["bytes"]) == (24, 24 * 2 * 64 * 128 * 2)
    # Once a step, all that this rank holds: half of every matrix and of the last norm, and the layers' norms.
    matrices = 2 * (128 * (2 * 128 + 2 * 64) + 3 * 128 * 256) + 2 * 512 * 128
    assert rows["replicas", "all_reduce"]["bytes"] == 2 * ((matrices + 128) // 2 + 4 * 128)
    assert all(0 <= row["exposed_seconds"] <= row["seconds"] + 1e-9 and row["seconds"] for row in rows.values())


def test_one_rank_alone_has_its_share_and_says_what_it_leaves_out(run_here):
    layout = ("distributed.one_rank=true", "distributed.ranks=64", "distributed.tensor=2", "distributed.context=2")
    outcome = run_here("pipeline=[workload,flops,benchmark]", "soc=910b2", "dtype=mixed_bf16", *layout, *TIMED)
    assert (outcome.exit_status, outcome.result["teardown"]["leaks"]) == (0, []), outcome.result["error"]
    case = outcome.case
    assert (outcome.result["device"]["count"], case["tokens"], case["flops"]["model"]) == (1, 32, near(TINY_FLOPS / 4))
    assert any("leave out communication" in note for note in case["notes"])
    assert case["bound"]["state_bytes"] == 16 * case["size"]["parameters"] / 64
    assert {row["dimension"] for row in case["profile"]["collectives"]} == {"shards", "context", "tensor"}
    assert all(row["bytes"] and row["seconds"] is None for row in case["profile"]["collectives"])
    assert not torch.distributed.is_initialized()


def test_one_rank_alone_gets_back_as_many_tokens_as_it_sends_to_experts(run_here):
    layout = ("distributed.one_rank=true", "distributed.ranks=8", "distributed.expert=4", "distributed.replicas=2")
    timed = ("pipeline=[workload,flops,benchmark]", "benchmark.iters=2", "benchmark.metrics=[latency]")
    outcome = run_here("workload.model_type=mixtral", "workload.clip_norm=1", *layout, *timed)
    assert outcome.exit_status == 0, outcome.result["error"]
    dimensions = {row["dimension"] for row in outcome.case["profile"]["collectives"]}
    assert dimensions == {"shards", "expert", "replicas", "all"}


def test_one_rank_of_ddp_reduces_its_gradients_once_a_step(run_here):
    layout = ("distributed.one_rank=true", "distributed.ranks=8", "distributed.strategy=ddp")
    case = run_here("pipeline=[workload,benchmark]", "workload.accumulation=2", *layout, *TIMED).case
    (row,) = (row for row in case["profile"]["collectives"] if row["name"] == "all_reduce")
    assert (row["dimension"], row["bytes"]) == ("replicas", case["size"]["parameter_bytes"])


class Largest(TorchDispatchMode):
    """The most values that one operator has written."""

    written = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta and not op.is_view and "empty" not in op.name():
            self.written = max(self.written, result.numel())
        return result


@pytest.mark.parametrize("step", ["train", "decode"])
def test_a_rank_writes_no_more_than_its_shard_when_it_builds(step):
    layout, config = Layout(64), SMALL | {"vocab_size": 6400, "hidden_size": 64}
    recipe = recipe_of(layout, config=config, step=step)
    with UndoLog() as undo:
        join_fake_group(64, undo)
        with Largest() as largest:
            instance = recipe.build_unfilled("cpu", undo)
        shard(instance, Meshes(layout, "cpu"))
        assert largest.written <= 64
        table = local_part(instance.module.model.embed_tokens.weight)
        assert (table.shape, table.float().std().item()) == ((100, 64), pytest.approx(0.2, rel=0.05))
        assert instance.step() is not None


def test_pretrained_weights_are_cut_from_the_checkpoint(tmp_path):
    whole = recipe_of(None).build("cpu", UndoLog()).module
    whole.save_pretrained(tmp_path)
    layout = Layout(4, tensor=2)
    recipe = HfRecipe(HfModel(model=str(tmp_path), pretrained=True, seq=16), BuildOptions(layout=layout, rank=3))
    with UndoLog() as undo:
        join_fake_group(4, undo, rank=3)
        shard(instance := recipe.build_unfilled("cpu", undo), Meshes(layout, "cpu"))
        ours, theirs = (model.model.layers[1].mlp.down_proj.weight for model in (instance.module, whole))
        assert torch.equal(local_part(ours), theirs[16:, 24:])


def test_a_check_builds_only_one_layer_of_each_kind():
    config = SMALL | {"num_hidden_layers": 9, "num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0, 1, 2]}
    excerpt = recipe_of(Layout(8, context=2), "qwen3_moe", config).for_one_device()
    assert (excerpt.describe()["layers"], excerpt.describe()["seq"], excerpt.is_never_whole) == (4, 8, False)


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [(op.name(), args)] if "c10d" in op.namespace else []
        return op(*args, **(kwargs or {}))


def test_a_rank_of_1024_is_traced_with_no_memory():
    layout = Layout(1024, replicas=4, context=2, tensor=8)
    mixed = DType("mixed_bf16", master_weights=True)
    recipe = recipe_of(
        layout, config=LLAMA_70B | {"num_hidden_layers": 2}, rank=517, dtype=mixed, seq=8192, clip_norm=1
    )
    with traced_rank(recipe, layout, 517) as (instance, meshes), Collectives() as mode:
        instance.step()
        shard_of_mlp = local_part(instance.module.model.layers[0].mlp.up_proj.weight)
        assert (shard_of_mlp.shape, shard_of_mlp.dtype) == ((28672 // 8 // 32, 8192), torch.float32)
    gathered = [args for name, args in mode.seen if name == "_c10d_functional::all_gather_into_tensor"]
    assert [(args[0].shape, meshes.dimension_of(args[2])) for args in gathered] == [((1, 512, 8192), "tensor")] * 8


def test_a_rank_with_experts_is_traced_as_if_routing_were_even():
    layout = Layout(1024, expert=4)
    with traced_rank(recipe_of(layout, "mixtral", SMALL | EXPERTS), layout) as (instance, _), Collectives() as mode:
        instance.step()
    sent = [args[2] for name, args in mode.seen if name.endswith("all_to_all_single") and args[0].dim() == 2]
    assert sent == [[16 * 2 // 4] * 4] * 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            "ranks=8 tensor=3",
            "tensor=3 does not divide 8 ranks. Nearest valid layouts: distributed.ranks=9; or .*tensor=4",
        ),
        ("ranks=12 replicas=2 expert=4", "replicas=2 x distributed.expert=4 does not divide 12 ranks"),
        ("ranks=8 strategy=ddp replicas=2", "replicas is for distributed.strategy=fsdp2"),
        ("ranks=8 pipeline=2", "pipeline=2 cannot be run"),
        ("one_rank=true", "needs distributed.ranks=N"),
        ("tensor=0", "distributed.tensor"),
    ],
)
def test_sizes_that_do_not_suit_the_ranks_are_refused_at_once(run_here, settings, message):
    with pytest.raises(InputError, match=message):
        run_here(*(f"distributed.{setting}" for setting in settings.split()))


@pytest.mark.parametrize(
    ("layout", "model_type", "config", "message"),
    [
        (Layout(8, tensor=4), "llama", SMALL, "the 2 key-value heads. Nearest valid layouts: distributed.tensor=2; or"),
        (
            Layout(8, tensor=2, context=4),
            "llama",
            SMALL,
            "4 attention heads. Nearest valid layouts: distributed.context=2",
        ),
        (Layout(2, tensor=2), "llama", SMALL | {"intermediate_size": 47}, "the 47 features"),
        (Layout(8, expert=8), "mixtral", SMALL | EXPERTS, "the 4 experts. Nearest valid layouts: distributed.expert=4"),
        (Layout(2, expert=2), "llama", SMALL, "it has no experts"),
        (Layout(2, tensor=2), "bert", {"num_hidden_layers": 2}, "not a causal language model"),
        (Layout(2, context=2), "lfm2", SMALL | {"full_attn_idxs": [1]}, "mixes tokens outside attention"),
    ],
)
def test_a_layout_that_does_not_suit_the_model_is_refused(layout, model_type, config, message):
    with pytest.raises(ImpossibleError, match=message):
        structure_of(recipe_of(layout, model_type, config).build("meta", UndoLog()), layout)


def test_a_function_cannot_be_split(run_here):
    outcome = run_here(*LINEAR, "distributed.one_rank=true", "distributed.ranks=2", "distributed.tensor=2")
    assert "only workload=hf" in outcome.result["error"]["message"]


def test_an_older_torch_refuses_by_name(monkeypatch):
    monkeypatch.setitem(collectives.PATHS, "derivatives", "torch:nothing_of_this_name")
    monkeypatch.setattr("runner.torch_private.UNAVAILABLE", {})
    layout = Layout(2, context=2)
    with pytest.raises(ImpossibleError, match=r"too old for distributed\.context"):
        structure_of(recipe_of(layout).build("meta", UndoLog()), layout)


def test_every_suggestion_divides_the_ranks():
    for ranks, *sizes in itertools.product((1, 6, 8, 720), (1, 3), (1, 2), (1, 7, 8), (1, 4)):
        layout = Layout(ranks, *sizes)
        if not layout.why_not_the_ranks():
            continue
        with pytest.raises(ImpossibleError) as refusal:
            layout.require()
        for suggestion in str(refusal.value).partition("valid layouts: ")[2].split("; or "):
            other = replace(layout, **{name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", suggestion)})
            assert other.state_shards * other.replicas == other.ranks
            assert other.state_shards % (other.context * other.tensor) == other.state_shards % other.expert == 0


def test_shares_sum_to_the_whole():
    assert [sum(Share(index, parts).of(1000) for index in range(parts)) for parts in (1, 3, 7, 2048)] == [1000] * 4


def test_a_refusal_is_the_outcome_though_it_ends_the_other_ranks():
    refused = Result(status="skipped", error=Error("does not divide", bad_input=True), cases=[])
    stopped = Result(status="interrupted", error=Error("Stopped because rank 1 ended."), cases=[])
    merged = merge_ranks([stopped, refused])
    assert (merged.status, merged.error, exit_status(merged)) == ("skipped", refused.error, 2)
