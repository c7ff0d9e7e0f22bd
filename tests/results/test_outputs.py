import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from runner.__main__ import main
from tests.results.samples import case, five, write_run, write_sweep

COMMANDS = ["compare A A -o", "report A -o", "report S -o", "archive A -o", "operators workload=tiny --export"]
MEASUREMENTS = [
    *("A/result.json", "./S/../A//result.json", "A/absent/../result.json", "~/A/result.json", "A/runner.log"),
    *("A/2_compile/timeline.jsonl", "S/summary.json", "S/summary.csv", "S/sweep.json", "S/0/result.json"),
    *(
        "linked_folder/result.json",
        "link.html",
        "hard_link.md",
        "baseline.json",
        "A.zip",
        "absent/../A.zip",
        "zip.html",
    ),
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_run(tmp_path / "A", case(seconds=five(1)), code="generated")
    write_sweep(tmp_path / "S", {"n": [1, 2]}, lambda n: [case(seconds=five(n))])
    Path("A/runner.log").write_text("a log")
    assert main(["archive", "A"]) == 0
    Path("linked_folder").symlink_to("A")
    Path("link.html").symlink_to("A/2_compile/timeline.jsonl")
    os.link("A/result.json", "hard_link.md")
    shutil.copy("A/result.json", "baseline.json")
    shutil.copy("A.zip", "zip.html")
    return lambda: {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
def test_no_output_takes_the_place_of_a_measurement(stored, capsys, command):
    before = stored()
    for path in MEASUREMENTS:
        assert main([*command.split(), path]) == 2, path
        assert "overwritten" in capsys.readouterr().err
    assert stored() == before


def test_the_pytest_plugin_overwrites_none_either(stored):
    before = stored()
    for option in ("--mfu-collect-marks=A/result.json", "--mfu-output=linked_folder"):
        command = [sys.executable, "-m", "pytest", "-p", "runner.pytest_plugin", "-p", "no:cacheprovider", option]
        assert "overwritten" in subprocess.run(command, capture_output=True, text=True).stderr
    assert stored() == before


@pytest.mark.parametrize("path", ["A/report.html", "A/comparison.json", "A/notes/pr.md", "summary.json"])
def test_an_earlier_output_may_be_written_again(stored, path):
    assert [main(["compare", "A", "A", "-o", path]) for _ in range(2)] == [0, 0]


def test_a_hard_link_does_not_carry_an_output_into_a_run(stored):
    os.link("A/runner.log", "log.md")
    assert main(["compare", "A", "A", "-o", "log.md"]) == 0
    assert Path("A/runner.log").read_text() == "a log"


def test_a_sweep_is_not_started_among_stored_runs(stored, capsys):
    assert main(["-m", "seed=1,2", "device=cpu,cpu", "hydra.sweep.dir=."]) == 2
    assert "already holds a run" in capsys.readouterr().err
