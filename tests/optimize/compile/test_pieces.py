import subprocess
import sys

import pytest
import torch

from runner.optimize.compile.pieces import split
from tests.optimize.compile.helpers import WORKLOADS, events, on, succeeded

PIECEWISE = "compile.strategy=piecewise"
WRONG = f"{WORKLOADS}:wrong_backward"


def test_equal_layers_are_compiled_once(run_here):
    outcome = run_here(*on("model"), PIECEWISE, "workload.arguments.layers=5")
    succeeded(outcome)
    # Five attention ops, and six stretches around them, of which the middle four are alike.
    assert events(outcome, "graph_split")[0]["num_subgraphs"] == 11
    (line,) = events(outcome, "piecewise_compile")
    assert (line["num_submods"], line["num_distinct"]) == (6, 3)
    assert [line["graph_index"] for line in events(outcome, "compiler_manager_compile")] == [0, 1, 5]


@pytest.mark.parametrize(("ops", "pieces"), [([], 1), (["sort"], 2), (["aten.sort", "cos"], 3), (["attention"], 1)])
def test_a_graph_is_cut_at_named_ops(ops, pieces):
    def step(x):
        values, order = torch.sort(x.sin())
        return (values * order).cos().exp()

    def backend(graph, inputs):
        stitched, names = split(graph, ops)
        assert len(names) == pieces
        return stitched.forward

    x = torch.randn(5)
    torch.testing.assert_close(torch.compile(step, backend=backend, fullgraph=True)(x), step(x))


@pytest.mark.parametrize(("listed", "shapes"), [(12, {None, 12}), (13, {None})])
def test_pieces_are_specialised_for_listed_sizes(run_here, listed, shapes):
    outcome = run_here(*on("model"), f"compile.shapes=[{listed}]", "workload.arguments={layers:1,length:12}")
    succeeded(outcome)
    assert {line["runtime_shape"] for line in events(outcome, "compiler_manager_compile")} == shapes


def test_right_pieces_pass_their_check(run_here):
    outcome = run_here(*on("model", "train"), "compile.debug=true", "workload.arguments.dropout=0.5")
    assert succeeded(outcome)["fallbacks"] == []


def test_the_first_wrong_piece_is_named_and_its_script_reproduces_it(run_here):
    outcome = run_here(*on("model", "backward", WRONG), "compile.debug=true")
    assert outcome.exit_status == 1
    # Piece 0 ends at the first attention op, before any tanh.
    assert "Piece 1 differs from eager: the gradient" in outcome.case["reason"]
    (line,) = events(outcome, "piece_mismatch")
    script = outcome.stage_folder("compile") / line["script"]
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (1, line["difference"]), done.stderr


def test_the_tolerance_is_the_configured_one(run_here):
    outcome = run_here(*on("model", "backward", WRONG), "compile.debug=true", "compile.tolerances.bf16.rtol=0.5")
    assert events(outcome, "piece_mismatch") == []
    assert outcome.case["compile"]["check"]["passed"] is False


@pytest.mark.parametrize(
    ("overrides", "eager"),
    [
        (["compile.debug=true", "compile.on_mismatch=eager"], [1, 2, 3]),
        (["compile.eager_pieces=[1,2,3]"], [1, 2, 3]),
        ([PIECEWISE, "compile.eager_pieces=all"], [0, 1, 2, 3]),
    ],
)
def test_a_fallback_gives_right_results_and_is_never_labelled_compiled(run_here, overrides, eager):
    outcome = run_here(*on("model", "backward", WRONG), *overrides)
    facts = outcome.case["compile"]
    assert (outcome.exit_status, facts["check"]["passed"], facts["compiled"]) == (0, True, False)
    assert [line.partition(" runs")[0] for line in facts["fallbacks"]] == [f"piece {index}" for index in eager]


def test_a_piece_keeps_its_id_when_it_is_traced_again(run_here):
    outcome = run_here(*on("class_of_its_own", "backward", WRONG), "compile.eager_pieces=[0]")
    facts = outcome.case["compile"]
    assert (facts["recompiles"], facts["check"]["passed"]) == (1, True)
