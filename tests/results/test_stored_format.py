"""format_1/ holds real runs as format 1 first stored them. Every later version must open them: never regenerate."""

import json
import math
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import jsonschema
import pytest

import runner
from runner.__main__ import main
from runner.devices.cpu import Cpu
from runner.masking import leaves
from runner.results import provenance
from runner.results.reader import open_stored
from tests.results.schemas import schema

STORED = Path(__file__).with_name("format_1")
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None, hydra=None)
from runner.__main__ import main
commands = ["archive run -o new.zip", "report new.zip", "report sweep.zip", "compare run run.zip"]
sys.exit(max(main(command.split()) for command in commands))
"""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "moved")


def test_the_stored_run_fits_the_published_schema():
    jsonschema.validate(json.loads((STORED / "run/result.json").read_text()), schema("result"))


def test_the_stored_folder_and_its_archive_are_one_run(stored, capsys):
    repeats = json.loads((stored / "run/result.json").read_text())["cases"][0]["seconds"]["repeats"]
    assert main(["compare", str(stored / "run"), str(stored / "run.zip"), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    (pair,) = document["pairs"]
    assert (pair["case"], pair["ratio"], document["differences"]) == ("tiny", 1, [])
    assert pair["b_seconds"] == pytest.approx((repeats[0]["median"] * repeats[1]["median"]) ** 0.5)


def test_the_stored_archive_still_gives_a_whole_report(stored):
    assert main(["report", str(stored / "run.zip")]) == 0
    page = (stored / "run.html").read_text()
    for part in ("MEASURED on", "BOUND on 910B2", "to achieved", "Roofline", "FLOPs by module", 'href="#code-0"'):
        assert part in page


def test_the_stored_sweep_compares_along_its_axis(stored, capsys):
    assert main(["compare", str(stored / "sweep.zip"), "--axis", "workload.batch", "--json"]) == 0
    (pair,) = json.loads(capsys.readouterr().out)["pairs"]
    assert "batch 1 -> 2" in pair["notes"][0]


def test_no_verb_needs_torch(stored):
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=stored, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 points over workload.batch" in (stored / "sweep.html").read_text()


def unzipped(name, folder):
    with zipfile.ZipFile(STORED / f"{name}.zip") as packed:
        packed.extractall(folder)
    return folder


@contextmanager
def edited(file):
    yield (data := json.loads(file.read_text()))
    file.write_text(json.dumps(data))


@pytest.mark.parametrize("name", ["ops", "decode", "ddp", "aot", "failed", "stand_in"])
def test_each_kind_of_run_opens_whole_and_gains_its_analysis(tmp_path, name):
    file = unzipped("results", tmp_path) / name / "result.json"
    written = json.loads(before := file.read_bytes())
    jsonschema.validate(written, schema("result"))
    with open_stored(file.parent) as stored:
        result = stored.runs[0].result
    jsonschema.validate(result, schema("result"))
    assert {key for key, _ in set(leaves(written)) - set(leaves(result))} <= {"cases.bound.fits"}
    assert result["findings"] or result["cases"][0]["findings"]
    for case in result["cases"]:
        if 0 < (useful := case["of_ceiling"] or 0) <= 1:
            step = case["seconds"]["median"]
            assert sum(case["losses"].values()) + useful * step == pytest.approx(step)
    assert (main(["report", str(file.parent)]), file.read_bytes()) == (0, before)


def test_the_points_of_a_stored_sweep_gain_their_analysis(stored):
    with open_stored(stored / "sweep.zip") as sweep:
        assert all(
            run.result["cases"][0]["findings"] == run.in_full().result["cases"][0]["findings"] != []
            for run in sweep.runs
        )


def test_all_that_format_1_allowed_still_opens(stored):
    with edited(stored / "run/result.json") as result:
        case = result["cases"][0]
        result |= {"overrides": None, "sources": None, "soc": None}
        case |= {"tokens": 128.0, "notes": None, "energy": math.nan, "losses": [2.5, 2.25], "check": "fine"}
        case["flops"] |= {"model": 169967616.25, "uncounted": None, "notes": ["Attention is given a dense mask."]}
        case["compile"] |= {"breaks": [{"count": None}], "seconds_by_phase": {"trace": None}}
        del case["size"], case["seconds"]["samples"]
    with open_stored(stored / "run") as opened:
        (case,), (data,) = opened.runs[0].record.cases, opened.runs[0].result["cases"]
    assert (case.tokens, case.model_flops, case.energy, case.size) == (128, 169967616, None, None)
    assert (data["user_losses"], data["user_check"], data["flops"]["model"]) == ([2.5, 2.25], "fine", 169967616.25)
    assert {"dense_mask", "graph_break"} <= {finding.cause for finding in case.findings}
    assert main(["report", str(stored / "run")]) == 0


@pytest.fixture
def interrupted(tmp_path):
    """Ctrl-C stopped it in the second of three points. It is made out to have run on this device and these packages."""
    sweep = unzipped("interrupted_sweep", tmp_path / "sweep")
    with edited(sweep / "sweep.json") as manifest:
        manifest["code"]["versions"] = provenance.versions() | {"mfu-runner": "0.1.0"}
    with edited(sweep / "0_0/result.json") as result:
        result["device"]["name"], result["started"] = Cpu().name, "2000-01-01T00:00:00+00:00"
    return sweep


def test_resume_keeps_an_earlier_versions_points_and_does_not_rank_them(run_command, interrupted):
    def versions():
        with open_stored(interrupted) as stored:
            return [run.record.versions["mfu-runner"] for run in stored.runs if run.record.status == "ok"]

    first, now = (interrupted / "0_0/result.json").read_bytes(), runner.__version__
    resumed = run_command("resume", interrupted)
    assert (resumed.exit_status, versions()) == (0, ["0.1.0", now, now]), resumed.output
    assert (interrupted / "0_0/result.json").read_bytes() == first
    for shown in (resumed.output, (interrupted / "report.html").read_text()):
        assert "1 point of 3 came from mfu-runner 0.1.0" in shown and "Not ranked: seed=0" in shown
    again = run_command("resume", interrupted, "--remeasure")
    assert (again.exit_status, versions(), "Not ranked" in again.output) == (0, [now] * 3, False)
    assert first in [file.read_bytes() for file in interrupted.glob(".unfinished/*/result.json")]


@pytest.mark.parametrize(
    ("versions", "cause"), [({"torch": "1"}, "torch was 1"), ({"mfu-runner": runner.__version__}, "own code")]
)
def test_resume_still_refuses_what_no_result_would_show(run_command, interrupted, versions, cause):
    with edited(interrupted / "sweep.json") as manifest:
        manifest["code"]["versions"] |= versions
    refused = run_command("resume", interrupted)
    assert (refused.exit_status, cause in refused.output) == (2, True)


def test_rerun_repeats_a_stored_run(run_command, interrupted, tmp_path):
    outcome = run_command("rerun", interrupted, "--point", "0_0", "hydra.run.dir=again")
    assert outcome.exit_status == 0, outcome.output
    (case,) = json.loads((tmp_path / "again/result.json").read_text())["cases"]
    assert (case["flops"]["model"], len(case["seconds"]["samples"])) == (2 * 64**3, 5)
