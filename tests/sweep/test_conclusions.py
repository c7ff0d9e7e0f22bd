"""What a sweep may conclude, in the terminal and in its report."""

import io
import json
import pickle

import pytest
from rich.console import Console

from runner.__main__ import main
from runner.analysis.sweeps import sweep_findings
from runner.report.html import as_html, page_of
from runner.results.reader import open_stored
from runner.sweep.display import print_summary
from runner.sweep.grid import Point
from runner.sweep.summary import read_row
from tests.results import samples
from tests.results.samples import case, count, five, write_sweep
from tests.sample_code import QUICK


def headlines(folder):
    with open_stored(folder) as stored:
        return [finding.message for finding in sweep_findings(stored)]


def shown(folder):
    """In the terminal, and in the report."""
    with open_stored(folder) as stored:
        rows = [read_row(folder, Point(0, run.folder, [], run.swept), {}) for run in stored.runs]
        print_summary(rows, stored, Console(file=(terminal := io.StringIO()), width=200))
        return terminal.getvalue(), as_html(page_of(stored, folder))


def edit(file, change):
    change(result := json.loads(file.read_text()))
    file.write_text(json.dumps(result))


def test_with_only_stand_ins_it_leads_with_the_bounds(tmp_path):
    def cases(dtype, soc):
        flops = count(by_dtype={"bf16": 10**14 * (1 if soc == "fast" else 1.5)})
        small = case("small", five(0.001 if dtype == "bf16" else 0.00616), role="stand_in", tokens=64)
        return [small, case(role="bound_only", flops=flops, work={"dtype": dtype})]

    axes = {"dtype": ["bf16", "fp16"], "soc": ["slow", "fast"]}
    sweep = write_sweep(tmp_path / "sweep", axes, cases, kind="cpu", sources={})
    assert headlines(sweep) == [
        "Bound: dtype=bf16 soc=fast has the lowest, 100 ms a step",
        "Bound: soc matters most: 1.50x",
        "The full-size model was not measured",
    ]
    terminal, page = shown(sweep)
    assert terminal.startswith("Bound: ")
    assert not any(words in terminal for words in ("6.16", "64,000", "tokens/s"))
    assert not any(words in page for words in ("6.16x", "best point", "tokens/s by"))


def test_the_lowest_bound_is_not_that_of_a_point_that_does_not_fit(tmp_path):
    def cases(soc):
        flops, size = count(by_dtype={"bf16": 10**14 * soc}), {"state_bytes": 1e12 if soc == 1 else 1}
        return [case(role="bound_only", flops=flops, size=size)]

    sweep = write_sweep(tmp_path / "sweep", {"soc": [1, 2]}, cases, kind="cpu", sources={})
    assert headlines(sweep) == [
        "Bound: soc=2 has the lowest, 200 ms a step",
        "Bound: the model does not fit at 1 point of 2",
    ]
    assert all("does not fit" in each.partition("100 ms")[2] for each in shown(sweep))


def test_a_measured_speed_is_not_averaged_by_soc(tmp_path):
    axes = {"batch": [1, 2], "soc": ["a", "b"]}
    sweep = write_sweep(tmp_path / "sweep", axes, lambda *_: [samples.profiled_case()], sources={})
    lines = {line.split()[0]: line for line in shown(sweep)[0].splitlines() if line.strip()}
    assert ("250 ms" in lines["batch=1"], "250 ms" in lines["soc=a"]) == (True, False)


def timed(seconds, tokens=None, flops=None, parameters=None, input_bytes=None, **work):
    size = {"parameters": parameters, "input_bytes": input_bytes}
    return case(seconds=five(seconds), tokens=tokens, flops=flops and count(model=flops), size=size, work=work)


@pytest.mark.parametrize(
    ("one", "other", "ratio"),
    [
        (timed(1, 8, 10**9, model="tiny"), timed(1745, 8, 10**12, model="large"), None),
        (timed(1, 8, parameters=10), timed(9, 8, parameters=90), None),
        (timed(1, 8, step="forward"), timed(3, 8, step="train"), None),
        (timed(1, 8, 10**9), timed(2, 8, 2 * 10**9), None),
        (timed(1, input_bytes=4, arguments={"n": 1}), timed(9, input_bytes=400, arguments={"n": 100}), None),
        (timed(1, None, 10**9, arguments={"n": 1}), timed(2, None, 10**12, arguments={"n": 10}), None),
        (timed(1, 8, 10**9, batch=1), timed(2, 64, 8 * 10**9, batch=8), "4.00x"),
        (timed(1, None, 10**9, model="m.py:naive"), timed(3, None, 10**9, model="m.py:fused"), "3.00x"),
        (timed(1, arguments={"block": 1}), timed(2, arguments={"block": 2}), "2.00x"),
        (timed(1, input_bytes=2), timed(2, input_bytes=4, dtype="fp32"), "2.00x"),
    ],
)
def test_there_is_a_ratio_only_between_like_work(tmp_path, one, other, ratio):
    sweep = write_sweep(tmp_path / "sweep", {"x": [0, 1]}, lambda x: [dict([one, other][x])], sources={})
    found = headlines(sweep)
    if ratio:
        assert found[1] == f"x matters: {ratio}"
    else:
        assert found == ["The points do different work"]
        assert not any("best point" in each or "matters" in each for each in shown(sweep))


def test_an_axis_still_counts_within_each_of_two_models(tmp_path):
    def cases(model, dtype):
        return [timed((1 if model == "tiny" else 1000) * (1 if dtype == "bf16" else 2), 8, model=model, dtype=dtype)]

    sweep = write_sweep(tmp_path / "sweep", {"workload": ["tiny", "large"], "dtype": ["bf16", "fp32"]}, cases)
    assert headlines(sweep) == ["The points do different work", "dtype matters: 2.00x"]


def test_a_point_that_loaded_another_version_of_a_file_is_marked_and_not_ranked(tmp_path, capsys):
    sweep = write_sweep(tmp_path / "s", {"x": [3, 2, 1]}, lambda x: [timed(x, 8)], sources={"m/config.json": "a"})
    edit(sweep / "1/result.json", lambda result: result["sources"].update({"only_here.py": "c"}))
    edit(sweep / "2/result.json", lambda result: result["sources"].update({"m/config.json": "b"}))
    assert headlines(sweep) == [
        "1 point of 3 ran different code or a different model",
        "x=2 is the best point",
        "x matters: 1.50x",
    ]
    assert main(["compare", str(sweep), "--axis", "x"]) == 0
    assert "changed during the sweep: m/config.json" in capsys.readouterr().out


def test_tuning_finds_no_winner_in_a_stand_in(run_command):
    settings = ("device=cpu", "workload=llama_1b", "workload.on_cpu=stand_in", "pipeline=[workload,benchmark]", *QUICK)
    outcome = run_command("-m", *settings, "workload.batch=2,512", "sweep.trials=2")
    assert (outcome.exit_status, "No winner: only a stand-in" in outcome.output) == (1, True)
    assert not [*outcome.folder.glob("experiment"), *outcome.folder.glob("winner*")]


def test_tuning_finds_no_winner_among_unlike_models(run_command):
    settings = ("device=cpu", "workload.step=forward", "pipeline=[workload,benchmark]", *QUICK)
    outcome = run_command("-m", *settings, "workload.config.num_hidden_layers=1,2", "sweep.trials=2")
    assert (outcome.exit_status, "No winner: the points do different work" in outcome.output) == (1, True)


EDITS_ITSELF = """
import pathlib
from tests.sample_code import linear

def build(device, dtype):
    if not (done := pathlib.Path("edited")).exists():
        done.touch()
        pathlib.Path(__file__).write_text(pathlib.Path(__file__).read_text() + "ROWS = 128")
        pathlib.Path("conf/experiment/mine.yaml").write_text("seed: 2")
    return linear(device, dtype, rows=ROWS)

ROWS = 4
"""


@pytest.fixture
def edited_while_running(tmp_path):
    (tmp_path / "model.py").write_text(EDITS_ITSELF)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("seed: 1\n")
    workload = ("workload=callable", "workload.target=model.py:build", "pipeline=[workload,flops]")
    return ("--config-dir=conf", "+experiment=mine", "device=cpu", *workload)


def test_an_edit_during_a_sweep_is_marked_and_resume_mends_it(run_command, tmp_path, edited_while_running):
    def statuses():
        return [point["status"] for point in json.loads((outcome.folder / "summary.json").read_text())["points"]]

    outcome = run_command("-m", *edited_while_running, "dtype=fp32,bf16")
    assert (outcome.exit_status, statuses()) == (1, ["ok", "changed"])
    assert "model.py changed during the sweep" in outcome.output
    assert json.loads((outcome.folder / "1_bf16/result.json").read_text())["config"]["seed"] == 1
    assert "model.py has changed" in run_command("resume", outcome.folder).output
    (tmp_path / "model.py").write_text(EDITS_ITSELF)
    (tmp_path / "conf/experiment/mine.yaml").write_text("seed: 1\n")
    assert (run_command("resume", outcome.folder).exit_status, statuses()) == (0, ["ok", "ok"])


def test_an_edit_between_repeats_fails_the_run(run_command, edited_while_running):
    outcome = run_command(*edited_while_running, "repeats=2")
    assert (outcome.exit_status, "model.py changed during the run" in outcome.output) == (1, True)


def test_resume_refuses_an_edited_model_config_and_a_changed_variable(run_command, tmp_path):
    (tmp_path / "model").mkdir()
    config = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    settings = ("workload=hf", "workload.model=model", "workload.seq=${oc.env:SEQ}", "pipeline=[workload]")
    folder = run_command("-m", "device=cpu", *settings, "seed=0,1", env={"SEQ": "8"}).folder
    assert "SEQ was 8 and is 16" in run_command("resume", folder, env={"SEQ": "16"}).output
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    assert "config.json has changed" in run_command("resume", folder, env={"SEQ": "8"}).output


def test_experiments_share_a_sweep_only_if_they_agree_on_its_axes(run_command, tmp_path):
    (tmp_path / "experiment").mkdir()
    for name, seeds in (("a", "1,2"), ("b", "3,4")):
        (tmp_path / f"experiment/{name}.yaml").write_text(f"hydra:\n  sweeper:\n    params:\n      seed: {seeds}\n")
    settings = (
        "-m",
        "--config-dir=.",
        "+experiment=a,b",
        "workload=callable",
        "workload.target=tests.sample_code:linear",
    )
    refused = run_command(*settings)
    assert (refused.exit_status, "experiment=b has other axes" in refused.output) == (2, True)
    # A fixed setting needs its stage at one point only.
    typed = ("seed=5", "device=cpu", "pipeline=[workload],[workload,flops]", "flops.where=meta")
    outcome = run_command(*settings, *typed)
    assert (outcome.exit_status, "4 ok" in outcome.output) == (0, True), outcome.output


def test_resume_refuses_an_edited_shape_file(run_command, tmp_path):
    (tmp_path / "shapes.yaml").write_text("mm:\n  shapes: [[1, 8, 8, 8]]\n")
    settings = ("workload=operators", "workload.ops=[mm]", "workload.shape_file=shapes.yaml", "pipeline=[workload]")
    folder = run_command("-m", "device=cpu", *settings, "seed=0,1").folder
    (tmp_path / "shapes.yaml").write_text("mm:\n  shapes: [[1, 8, 8, 16]]\n")
    assert "shapes.yaml has changed" in run_command("resume", folder).output


def test_a_point_that_an_earlier_version_measured_is_not_ranked(tmp_path):
    sweep = write_sweep(
        tmp_path / "s", {"x": [1, 2, 3]}, lambda x: [timed(x, 8)], started="2", versions={"mfu-runner": "9"}
    )
    edit(sweep / "0/result.json", lambda result: result.update(started="1", versions={"mfu-runner": "8"}))
    assert headlines(sweep) == ["1 point of 3 came from mfu-runner 8", "x=2 is the best point", "x matters: 1.50x"]


def test_a_row_takes_no_more_memory_for_a_larger_config_or_environment(tmp_path):
    write_sweep(tmp_path, {"seed": ["0"]}, lambda seed: [case("step", five(0.001))])
    (file,) = tmp_path.glob("*/result.json")
    point = Point(0, file.parent.name, [], {})
    before = len(pickle.dumps(read_row(tmp_path, point, {})))
    entries = {f"name{index}": "value" for index in range(100)}
    for section in ("config", "environment", "versions", "sources"):
        edit(file, lambda result, section=section: result.setdefault(section, {}).update(entries))
    assert len(pickle.dumps(read_row(tmp_path, point, {}))) == before
