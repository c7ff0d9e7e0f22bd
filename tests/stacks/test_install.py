"""Installing beside a stack that is already there, and `make run` on an Ascend host."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT
from tests.test_main_job import copy_of_repository

THEIRS = {"torch", "torch-npu", "triton", "triton-ascend", "transformers"}
TINY_FUNCTION = ("workload=callable", "workload.target=tests.optimize.inductor.probe:build", "dtype=fp32")


@pytest.fixture
def with_driver(tmp_path):
    smi = tmp_path / "bin/npu-smi"
    smi.parent.mkdir()
    smi.write_text("#!/bin/sh\nexit 1\n")
    smi.chmod(0o755)
    return {"PATH": f"{smi.parent}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}


def seems_installed(folder, package, version):
    (folder / f"{package}-{version}.dist-info").mkdir()
    (folder / f"{package}-{version}.dist-info/METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


def make(folder, *arguments, env):
    command = ["make", "-f", ROOT / "Makefile", f"PYTHON={sys.executable}", *arguments]
    env = os.environ | {"MAKEFLAGS": ""} | env
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)


def test_no_requirement_of_ours_can_replace_a_package_of_the_stack():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    assert sorted(str(each) for each in map(Requirement, listed) if each.name in THEIRS) == ["torch", "transformers"]


def test_an_older_transformers_stops_only_its_own_models(run_command, tmp_path):
    env = seems_installed(tmp_path, "transformers", "4.57.1")
    refused = run_command("device=cpu", "pipeline=[workload]", env=env)
    assert (refused.exit_status, "transformers 5.2 or later is needed, and 4.57.1" in refused.output) == (2, True)
    outcome = run_command("device=cpu", "pipeline=[workload,flops]", *TINY_FUNCTION, env=env)
    assert outcome.exit_status == 0, outcome.output


def test_an_older_torch_is_refused_by_name(run_command, tmp_path):
    outcome = run_command("device=cpu", env=seems_installed(tmp_path, "torch", "2.6.0+cpu"))
    assert (outcome.exit_status, "torch 2.7 or later is needed, and 2.6.0+cpu" in outcome.output) == (2, True)


def test_an_ascend_host_without_torch_npu_never_measures_its_cpu_unasked(run_command, with_driver):
    outcome = run_command("pipeline=[workload]", *TINY_FUNCTION, env=with_driver)
    assert (outcome.exit_status, "has no torch_npu" in outcome.output) == (2, True)
    assert run_command("pipeline=[workload]", *TINY_FUNCTION, "device=cpu", env=with_driver).exit_status == 0


def test_make_run_stops_there_before_it_installs_anything(tmp_path, with_driver):
    source = copy_of_repository(tmp_path / "source", "kept")
    done = make(source, "run", "TORCH=--no-such-option", env=with_driver)
    assert (done.returncode, "torch-npu of the same version" in done.stderr) == (2, True)
    assert not list(source.glob(".venv*"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "device=npu +experiment=mfu_910b"), (["ARGS=device=cpu"], "device=cpu"), (["ARGS=doctor"], "doctor")],
)
def test_with_torch_npu_make_run_asks_for_the_npu_and_for_no_torch(tmp_path, arguments, expected):
    (tmp_path / "torch_npu.py").touch()
    (tmp_path / "pyproject.toml").touch()
    *setting_up, last = make(
        tmp_path, "--dry-run", "--no-print-directory", "run", *arguments, env={}
    ).stdout.splitlines()
    assert last.startswith(".venv-ascend-")
    assert last.partition("-m runner")[2].split() == expected.split()
    assert [line.partition("install")[2] for line in setting_up if "pip install" in line] == [" --quiet --editable ."]
