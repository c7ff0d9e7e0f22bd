import json
import os
import subprocess
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from unittest import mock

import pytest
import torch

from runner import api
from runner.errors import InputError
from runner.pipeline import Stage
from runner.pipeline.watch import Watch
from runner.results.archive import pack
from runner.results.reader import open_stored
from runner.torch_private import UNAVAILABLE, find, optional
from tests.conftest import Outcome
from tests.sample_code import LINEAR, PROBE, QUICK, changes


def state():
    return (
        os.getenv("PROBE_VARIABLE"),
        torch.nn.functional.relu,
        torch.nn.Linear.forward,
        torch._inductor.config.max_autotune,
        torch._dynamo.config.recompile_limit,
        "probe::twice" in torch._C._dispatch_get_all_op_names(),
        torch._C._len_torch_dispatch_stack(),
        torch.get_float32_matmul_precision(),
    )


@pytest.fixture(autouse=True)
def imported():
    import torch._dynamo
    import torch._inductor.config  # noqa: F401


@pytest.mark.parametrize(
    ("then", "after_changes", "status"),
    [
        ("nothing", 99, "ok"),
        ("SIGINT", 99, "interrupted"),
        ("SIGTERM", 99, "interrupted"),
        *(("raise", count, "failed") for count in range(8)),
    ],
)
def test_every_change_is_undone_however_the_stage_ends(tmp_path, then, after_changes, status):
    before = state()
    settings = [
        "device=cpu",
        *LINEAR,
        *PROBE,
        "dtype=tf32",
        f"probe.then={then}",
        f"probe.after_changes={after_changes}",
    ]
    with pytest.raises(KeyboardInterrupt) if status == "interrupted" else nullcontext():
        api.run(settings, tmp_path)
    outcome = Outcome(tmp_path, 0)
    assert state() == before
    assert (outcome.result["status"], outcome.stage("probe")["status"]) == (status, status)
    assert outcome.result["teardown"]["leaks"] == []
    if status == "failed":
        assert outcome.result["error"] == {"stage": "probe", "message": "ValueError: planted", "bad_input": False}


def test_a_failing_undo_is_a_leak_and_the_rest_is_undone(run_here):
    before = state()
    teardown = run_here(*LINEAR, *PROBE, "probe.then=bad_undo").result["teardown"]
    assert state() == before
    assert not teardown["clean"]
    assert teardown["leaks"] == ["could not undo a planted undo: ZeroDivisionError: division by zero"]


ELSEWHERE = []


@dataclass
class Leaky(Stage):
    as_import: bool = False

    def run(self, run, folder):
        with run.importing("a library") if self.as_import else nullcontext():
            for change in changes(ELSEWHERE[0])[:-1]:
                change()


@pytest.mark.parametrize("as_import", [False, True])
def test_what_bypasses_the_log_is_a_leak_unless_an_import_did_it(run_here, make_run, as_import):
    ELSEWHERE[:] = [make_run().undo]
    stage = [f"+leaky._target_={__name__}.Leaky", f"leaky.as_import={as_import}", "pipeline=[workload,leaky]"]
    teardown = run_here(*LINEAR, *stage).result["teardown"]
    changed = {
        "environment variable PROBE_VARIABLE",
        "attribute of torch.nn.functional: relu",
        "attribute of torch.nn.modules.linear.Linear: forward",
        "torch._inductor.config max_autotune",
        "torch._dynamo.config recompile_limit",
        "registered op probe::twice",
    }
    by_import = {change for entry in teardown["imports"] if entry["name"] == "a library" for change in entry["changes"]}
    assert (set(teardown["leaks"]), by_import) == ((set(), changed) if as_import else (changed, set()))
    assert teardown["clean"] == as_import


def test_modes_and_precision_are_watched(make_run):
    watch, undo = Watch(), make_run().undo
    changes(undo)[-1]()
    undo.defer("precision", lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert {"torch's dispatch modes", "torch's matmul precision"} <= set(watch.leaks())


def test_two_whole_pipelines_in_one_process(run_here):
    for _ in range(2):
        outcome = run_here(*LINEAR, *QUICK, "compile.backend=aot_eager")
        assert (outcome.result["status"], outcome.result["teardown"]["leaks"]) == ("ok", [])
        assert outcome.case["flops"]["model"] == 2 * (2 * 4 * 16 * 16)
        names = ["1_inductor", "2_workload", "3_custom_ops", "4_flops", "5_compile", "6_benchmark", "7_predict"]
        assert [stage["folder"] for stage in outcome.result["stages"]] == names
        assert all((outcome.folder / name).is_dir() for name in names)


@pytest.mark.parametrize("kept", ["inductor", "custom_ops", "flops", "compile", "benchmark"])
def test_any_stage_works_with_the_workload_alone(run_here, kept):
    pipeline = "[inductor,workload]" if kept == "inductor" else f"[workload,{kept}]"
    quickly = {"compile": ["compile.backend=aot_eager"], "benchmark": QUICK}.get(kept, [])
    outcome = run_here(*LINEAR, *quickly, f"pipeline={pipeline}")
    assert outcome.result["status"] == "ok"
    assert (outcome.case["flops"] is not None, outcome.case["seconds"] is not None) == (
        kept == "flops",
        kept == "benchmark",
    )
    assert outcome.case["mfu"] is None


@dataclass
class Reader(Stage):
    def run(self, run, folder):
        so_far = json.loads((run.folder / "result.json").read_text())
        return {"status": so_far["status"], "stages": [stage["status"] for stage in so_far["stages"]]}


def test_the_result_is_on_disk_between_stages_and_does_not_read_ok(run_here):
    outcome = run_here(*LINEAR, f"+reader._target_={__name__}.Reader", "pipeline=[workload,reader,flops]")
    assert outcome.facts("reader") == {"status": "running", "stages": ["ok", "running", "skipped"]}


def test_provenance_has_no_secret(run_here, monkeypatch, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    monkeypatch.chdir(tmp_path)
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "Start", "--allow-empty"], check=True)
    commit = subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()
    secrets = {
        "HF_TOKEN": "s3cret",
        "TORCHINDUCTOR_REDIS_URL": "redis://me:s3cret@localhost",
        "NCCL_AUTH_KEY": "s3cret",
    }
    for name, value in {**secrets, "NCCL_DEBUG": "WARN"}.items():
        monkeypatch.setenv(name, value)
    outcome = run_here(*LINEAR, "pipeline=[workload]", "seed=7")
    assert "s3cret" not in (outcome.folder / "result.json").read_text()
    assert outcome.result["environment"]["NCCL_DEBUG"] == "WARN"
    assert outcome.result["git"] == {"commit": commit, "dirty": False}
    assert datetime.fromisoformat(outcome.result["committed"]) <= datetime.fromisoformat(outcome.result["started"])
    assert outcome.result["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert outcome.result["config"]["seed"] == 7


def test_no_run_overwrites_another(run_here):
    first = run_here(*LINEAR, "pipeline=[workload]")
    before = (first.folder / "result.json").read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        api.run([*LINEAR, "pipeline=[workload]"], first.folder)
    assert (first.folder / "result.json").read_bytes() == before


def test_an_absent_device_is_bad_input(run_here):
    outcome = run_here("device=npu", "pipeline=[workload]")
    assert (outcome.exit_status, outcome.result["cases"]) == (2, [])
    assert "device=npu" in outcome.result["error"]["message"]


def test_a_workload_that_compiles_itself_leaves_no_leak(run_command, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "def build(device, dtype):\n"
        "    return torch.compile(torch.nn.GELU()), (torch.ones(4, 8, device=device, dtype=dtype),)\n"
    )
    workload = ("workload=callable", "workload.target=own.py:build")
    outcome = run_command("device=cpu", *workload, "pipeline=[workload,benchmark]", "benchmark=quick")
    assert outcome.exit_status == 0, outcome.output
    assert outcome.result["teardown"]["leaks"] == []


@dataclass
class Adds(Stage):
    name: str = "mine"

    def run(self, run, folder):
        run.cases[0].facts[self.name] = {"norms": torch.tensor([0.5, torch.nan])}
        with optional("a planted feature"):
            find("torch:_no_such_name")


@pytest.fixture
def adding(run_here):
    stage = (f"+adds._target_={__name__}.Adds", "pipeline=[workload,adds,flops]")
    with mock.patch.dict(UNAVAILABLE):
        yield lambda name: run_here(*LINEAR, *stage, f"adds.name={name}")


@pytest.mark.parametrize(("name", "stored_as"), [("mine", "mine"), ("extra", "extra"), ("losses", "user_losses")])
def test_a_users_fact_is_a_field_of_the_case_and_survives_an_archive(adding, tmp_path, name, stored_as):
    outcome = adding(name)
    pack(outcome.folder, tmp_path / "run.zip")
    with open_stored(tmp_path / "run.zip") as stored:
        assert stored.runs[0].result == outcome.result
        assert outcome.case[stored_as] == stored.runs[0].record.cases[0].extra[stored_as] == {"norms": [0.5, None]}


def test_a_fact_that_would_make_the_result_unreadable_fails_its_case(adding):
    result = adding("tokens").result
    assert (result["status"], result["error"]["stage"]) == ("failed", "adds")
    assert "$.tokens" in result["cases"][0]["reason"]


def test_the_result_names_a_feature_that_torch_cannot_serve(adding):
    assert adding("mine").result["unavailable"]["a planted feature"] == "this torch has no torch._no_such_name"
