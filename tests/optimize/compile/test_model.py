import re

import pytest
import torch

from runner.optimize.compile.model import compile_model
from runner.optimize.compile.options import CompileOptions
from runner.results.records import Region
from runner.undo import UndoLog
from tests.optimize.compile.helpers import events, on, succeeded, timeline
from tests.optimize.compile.workloads import Model

TIMED = ["pipeline=[workload,compile,benchmark]", "benchmark.warmup=1", "benchmark.iters=2"]


@pytest.mark.parametrize(
    ("asked", "strategy", "graphs"), [("auto", "regional", 3), ("whole", "whole", 1), ("aot", "whole", 1)]
)
def test_a_plain_model_is_compiled_in_place_and_put_back(asked, strategy, graphs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokens = Model(layers=4), torch.randint(50, (2, 12))
    expected, names = model(tokens), list(model.state_dict())
    with UndoLog() as undo:
        compiled = compile_model(model, undo, CompileOptions(asked, backend="aot_eager"))
        torch.testing.assert_close(model(tokens), expected)
        assert list(model.state_dict()) == names
    record = compiled.record()
    assert (record.compiled, record.strategy, record.graphs) == (True, strategy, graphs)
    assert (Region("trunk.blocks.0", "Block", 4) in record.regions) == (strategy == "regional")
    assert not [module for module in model.modules() if "forward" in vars(module)]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("step", ["forward", "train"])
@pytest.mark.parametrize(
    # Regional: embedding, block, head with loss. Piecewise: before the first attention, between two, after the last.
    ("strategy", "graphs"),
    [("whole", 1), ("regional", 3), ("piecewise", 3), ("aot", 1)],
)
def test_a_strategy_agrees_with_eager_and_traces_once(run_here, strategy, graphs, step):
    facts = succeeded(run_here(*on("model", step), f"compile.strategy={strategy}"))
    assert (facts["strategy"], facts["graphs"], facts["recompiles"], facts["breaks"]) == (strategy, graphs, 0, [])
    assert sum(facts["seconds_by_phase"].values()) == pytest.approx(facts["first_step_seconds"], rel=0.05)


@pytest.mark.parametrize(("strategy", "step"), [("regional", "train"), ("piecewise", "backward"), ("aot", "backward")])
def test_a_strategy_works_with_inductor_and_its_cache(run_here, strategy, step):
    overrides = [*on("model", step, "inductor"), f"compile.strategy={strategy}", "workload.arguments.layers=2"]
    first, second = (succeeded(run_here(*overrides)) for _ in range(2))
    assert second["kernels"] == first["kernels"] > 0
    assert (second["cache_hits"], second["cache_misses"]) == (first["graphs"], 0)


def test_an_embedding_can_be_left_eager(run_here):
    facts = succeeded(run_here(*on("model", backend="eager"), "compile.embeddings=false"))
    assert (facts["graphs"], facts["eager_embeddings"]) == (2, ["trunk.embedding"])


def test_the_work_does_not_grow_with_depth(run_here):
    few, many = (run_here(*on("model"), f"workload.arguments.layers={layers}") for layers in (2, 24))
    assert succeeded(many)["strategy"] == "regional"
    assert {"module": "trunk.blocks.0", "type": "Block", "copies": 24} in many.case["compile"]["regions"]
    assert [line["event"] for line in timeline(few)] == [line["event"] for line in timeline(many)]


@pytest.mark.parametrize(
    ("overrides", "strategy", "why"),
    [
        (on("sine"), "whole", "no repeated blocks"),
        ([*on("sine"), "compile.strategy=regional"], "whole", "regional was asked for"),
        ([*on("model"), "compile.fullgraph=true"], "whole", "fullgraph"),
    ],
)
def test_the_choice_is_explained(run_here, overrides, strategy, why):
    facts = succeeded(run_here(*overrides))
    assert facts["strategy"] == strategy
    assert why in facts["why"]


@pytest.mark.parametrize(
    ("overrides", "strategy"),
    [
        (["workload=tiny", "workload.step=train", "workload.checkpointing=true"], "regional"),
        (["workload=tiny", "workload.step=decode"], "whole"),
        (["workload=vit", "workload.step=backward", "dtype=amp_bf16"], "regional"),
        (["workload=moe", "workload.step=backward"], "regional"),
    ],
)
def test_a_transformers_model_is_timed_with_the_code_of_its_first_step(run_here, overrides, strategy):
    outcome = run_here(*overrides, "workload.on_cpu=stand_in", "compile.backend=eager", *TIMED)
    facts = succeeded(outcome)
    assert (facts["strategy"], facts["recompiles"], facts["breaks"]) == (strategy, 0, [])
    assert facts["graphs"] == (4 if strategy == "regional" else 1)


@pytest.mark.parametrize("strategy", ["whole", "regional", "piecewise"])
def test_dynamic_shapes_reach_the_graph(run_here, strategy):
    outcome = run_here(*on("model", backend="eager"), f"compile.strategy={strategy}", "compile.dynamic=true")
    succeeded(outcome)
    graph = events(outcome, "compiler_manager_compile", "before")[0]["files"][0]
    assert re.search(r"\[s\d+, s\d+", (outcome.stage_folder("compile") / graph).read_text())


def test_inductors_mode_reaches_inductor(run_here):
    modes = ("default", "max-autotune-no-cudagraphs")
    outcomes = [run_here(*on("sine", backend="inductor"), f"compile.mode={mode}") for mode in modes]
    assert all(map(succeeded, outcomes))
    assert len({events(outcome, "compiler_manager_load")[0]["cache_key"] for outcome in outcomes}) == 2


def test_each_operator_case_has_its_own_entry(run_here):
    suite = ["workload=operators", "workload.ops=[add]", "workload.shapes=[[2],[3],[4],[5],[6],[7],[8],[9],[10],[11]]"]
    cases = run_here(*suite, "dtype=fp32", "compile.backend=eager", "pipeline=[workload,compile]").result["cases"]
    assert len(cases) >= 10
    assert {(case["compile"]["compiled"], case["compile"]["recompiles"]) for case in cases} == {(True, 0)}


@pytest.mark.parametrize("sharding", ["ddp", "fsdp2"])
def test_a_sharded_model_is_compiled_and_checked_unsharded(run_command, sharding):
    sharded = [f"distributed.strategy={sharding}", "distributed.ranks=2", "device=cpu"]
    facts = succeeded(run_command(*on("model", "train", "eager"), *sharded))
    assert (facts["strategy"], facts["check"]["differs_from_timed"]) == ("regional", ["unsharded"])


@pytest.mark.cuda
@pytest.mark.parametrize("setting", ["strategy=regional", "strategy=piecewise", "strategy=aot", "mode=reduce-overhead"])
def test_on_a_gpu(run_here, setting):
    assert succeeded(run_here(*on("model", "train", "inductor"), "device=cuda", f"compile.{setting}", *TIMED))[
        "kernels"
    ]
