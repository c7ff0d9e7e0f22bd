"""Code that runs eagerly is never labelled compiled."""

import linecache

import pytest
import torch

from tests.optimize.compile.helpers import WORKLOADS, events, on, succeeded


def source_at(where):
    file, _, line = where.rpartition(":")
    return linecache.getline(file, int(line)).strip()


def test_a_graph_break_is_told_with_its_line(run_here):
    facts = succeeded(run_here(*on("with_break")))
    (found,) = facts["breaks"]
    assert (facts["graphs"], found["count"], source_at(found["where"])) == (2, 1, "torch._dynamo.graph_break()")
    assert "graph_break" in found["reason"]


def test_fullgraph_fails_at_a_break(run_here):
    assert run_here(*on("with_break"), "compile.fullgraph=true").exit_status == 1


@pytest.mark.parametrize(
    ("workload", "reason"),
    [
        ("break_in_a_loop", "loop ("),
        ("break_in_a_sequence", "container.py"),
        ("break_in_a_checkpoint", "a checkpointed block"),
        ("disabled", "torch.compiler.disable"),
        ("nothing_to_trace", "captured no graph"),
        ("many_shapes", "recompile limit"),
    ],
)
def test_code_left_eager_is_reported(run_here, workload, reason):
    outcome = run_here(*on(workload, backend="eager"))
    assert (outcome.exit_status, outcome.case["compile"]["compiled"]) == (0, False)
    assert reason in outcome.case["compile"]["reason"]


def test_a_suppressed_error_is_reported(run_here):
    with torch._dynamo.config.patch(suppress_errors=True):
        facts = run_here(*on("sine", backend=f"{WORKLOADS}:raises")).case["compile"]
    assert not facts["compiled"]
    assert "suppressed" in facts["reason"]
    assert "this back end compiles nothing" in facts["reason"]


def test_a_recompile_in_a_later_stage_joins_the_timeline(run_here):
    timed = ["pipeline=[workload,compile,benchmark]", "benchmark.warmup=4", "benchmark.iters=2", "compile.check=false"]
    outcome = run_here(*on("counts_its_calls", backend="eager"), *timed)
    recompiles = events(outcome, "recompile")
    assert outcome.case["compile"]["recompiles"] == len(recompiles) >= 3
    assert "calls == " in recompiles[0]["reason"]
    assert source_at(recompiles[0]["where"]) in ("self.calls += 1", "def forward(self, x):")
