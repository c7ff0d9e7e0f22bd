import csv
import json
import signal
import subprocess
import sys

import yaml

from tests.ascend.stand_in import environment
from tests.isolation.test_workers import wait_for
from tests.sample_code import LINEAR, PROBE, QUICK

BASE = ("-m", "device=cpu", *LINEAR, *PROBE, "probe.after_changes=2")


def points_of(folder):
    return json.loads((folder / "summary.json").read_text())["points"]


def results_of(folder):
    return [json.loads((folder / point["folder"] / "result.json").read_text()) for point in points_of(folder)]


def test_every_kind_of_failure_is_recorded_and_the_sweep_goes_on(run_command):
    axes = ("probe.then=raise,SIGSEGV,SIGKILL,exit,hog,hang,nothing", "timeout=null,null,null,null,null,2,null")
    outcome = run_command(*BASE, *axes, "sweep.paired=[probe.then,timeout]")
    results = results_of(outcome.folder)
    assert outcome.exit_status == 1
    statuses = ["failed", "crashed", "crashed", "crashed", "failed", "timeout", "ok"]
    assert [result["status"] for result in results] == statuses
    causes = ["planted", "SIGSEGV", "memory runs out", "status 3", "Out of memory", "timeout=2"]
    for result, cause in zip(results, causes, strict=False):
        assert cause in result["error"]["message"]
        assert cause in outcome.output
    assert all(result["stages"][0]["status"] == "ok" for result in results[:5])
    assert results[1]["error"]["stage"] == "probe"
    assert "Traceback" not in outcome.output


def test_a_dtype_and_soc_sweep_is_the_same_in_reverse(run_command):
    def by_point(dtypes, socs):
        pipeline = "pipeline=[workload,probe,flops,benchmark]"
        outcome = run_command(*BASE, *QUICK, pipeline, f"dtype={dtypes}", f"soc={socs}")
        assert outcome.exit_status == 0, outcome.output
        return outcome, {
            tuple(point["swept"].values()): (
                result["status"],
                result["stages"][1]["facts"].get("seen"),
                [(case["flops"], case["bound"]) for case in result["cases"]],
            )
            for point, result in zip(points_of(outcome.folder), results_of(outcome.folder), strict=True)
        }

    outcome, forwards = by_point("fp32,bf16,fp8", "910b2,910_9391")
    assert forwards == by_point("fp8,bf16,fp32", "910_9391,910b2")[1]
    assert forwards["bf16", "910b2"][:2] == ("ok", ["bf16"])
    assert forwards["fp8", "910b2"][0] == "skipped"
    assert "has no fp8" in outcome.output
    with (outcome.folder / "summary.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["dtype"], row["soc"], row["mfu"]) for row in rows[:2]] == [
        ("fp32", "910b2", ""),
        ("fp32", "910_9391", ""),
    ]
    assert float(rows[0]["seconds"]) == results_of(outcome.folder)[0]["cases"][0]["seconds"]["median"]
    assert (outcome.folder / "report.html").is_file()


def test_a_variable_that_is_read_at_import_gets_a_server_of_its_own(run_command):
    outcome = run_command(*BASE, "seed=0,1", "probe.variable=a,b")
    facts = [result["stages"][1]["facts"] for result in results_of(outcome.folder)]
    assert [each["born_with"] for each in facts] == [[f"PROBE_READ_AT_IMPORT={value}"] for value in "abab"]
    assert facts[0]["parent"] == facts[2]["parent"] != facts[1]["parent"]


def test_ctrl_c_keeps_what_is_finished_and_resume_runs_the_rest(run_command, tmp_path):
    model, folder = tmp_path / "my_model.py", tmp_path / "扫描 1"
    model.write_text(source := "from tests.sample_code import linear as build\n")
    axis = "probe.then=nothing,hang_once,nothing"
    arguments = [*BASE, "workload.target=my_model:build", axis, f"hydra.sweep.dir={folder}"]
    command = subprocess.Popen([sys.executable, "-m", "runner", *arguments], cwd=tmp_path, stdout=subprocess.PIPE)
    wait_for(lambda: (folder / "hung").exists() or command.poll() is not None)
    assert "still running" in run_command("resume", folder).output
    command.send_signal(signal.SIGINT)
    assert b"runner resume" in command.communicate(timeout=60)[0]
    assert (command.returncode, [point["status"] for point in points_of(folder)]) == (130, ["ok", "interrupted"])
    first = folder / "0_nothing/result.json"
    kept = first.read_text()

    model.write_text(source + "WIDTH = 32\n")
    refused = run_command("resume", folder)
    assert (refused.exit_status, "my_model.py has changed" in refused.output) == (2, True)
    model.write_text(source)

    first.write_text(kept.replace(json.loads(kept)["device"]["name"], "Another chip"))
    refused = run_command("resume", folder)
    assert (refused.exit_status, "it ran on Another chip" in refused.output) == (2, True)
    first.write_text(kept)

    assert run_command("resume", folder).exit_status == 0
    assert [point["status"] for point in points_of(folder)] == ["ok"] * 3
    assert first.read_text() == kept


def test_submitit_gives_the_same_folders_and_summary(run_command):
    outcome = run_command(*BASE, "hydra/launcher=submitit_local", "probe.then=nothing,SIGSEGV")
    assert outcome.exit_status == 1, outcome.output
    assert [(point["folder"], point["status"]) for point in points_of(outcome.folder)] == [
        ("0_nothing", "ok"),
        ("1_SIGSEGV", "crashed"),
    ]
    assert (outcome.folder / ".submitit").is_dir()


def test_points_spread_over_the_devices(run_command):
    outcome = run_command(*BASE, "device=npu", "probe.after_changes=0", "seed=0,1", env=environment(devices=2))
    assert outcome.exit_status == 0, outcome.output
    assert [result["stages"][1]["facts"]["device"] for result in results_of(outcome.folder)] == ["npu:0", "npu:1"]


def test_tuning_picks_the_fastest_point_that_works_and_writes_it_as_an_experiment(run_command):
    workload = ("workload=callable", "workload.target=tests.sample_code:sleeper", "pipeline=[workload,benchmark]")
    axes = ("workload.arguments.seconds=0.2,0.02,0", "workload.arguments.broken=false,false,true")
    paired = "sweep.paired=[workload.arguments.seconds,workload.arguments.broken]"
    outcome = run_command("-m", "device=cpu", *workload, *QUICK, *axes, paired, "sweep.trials=3")
    assert outcome.exit_status == 0, outcome.output
    tuned = yaml.safe_load((outcome.folder / "experiment/tuned.yaml").read_text())
    assert tuned["workload"]["arguments"] == {"seconds": 0.02, "broken": False}
    (again,) = outcome.folder.glob("winner_*/result.json")
    measured = json.loads(again.read_text())
    assert len(measured["cases"][0]["seconds"]["repeats"]) == 3
    shown = run_command("--config-dir", outcome.folder, "+experiment=tuned", "--cfg", "job")
    assert yaml.safe_load(shown.output)["workload"] == measured["config"]["workload"]


def test_resume_tries_a_point_that_timed_out_again(run_command):
    outcome = run_command(*BASE, "probe.then=hang_once,nothing", "timeout=3")
    assert (points_of(outcome.folder)[0]["status"], "runner resume" in outcome.output) == ("timeout", True)
    assert "start a new sweep" in run_command("resume", outcome.folder, "seed=1").output
    assert run_command("resume", outcome.folder, "timeout=600").exit_status == 0
    assert results_of(outcome.folder)[0]["config"]["timeout"] == 600
