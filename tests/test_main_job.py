"""The main job as a user gets it: from a built wheel, in a folder that has a `conf` and a `stages` of its own."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.conftest import ROOT


def llama_step_flops(batch, seq, hidden, feed_forward, layers, heads, kv_heads, vocabulary):
    """Forward and backward: six FLOPs a weight a token, and three times the two causal attention products."""
    weights = layers * hidden * (2 * hidden + 2 * hidden * kv_heads // heads + 3 * feed_forward) + hidden * vocabulary
    return batch * (6 * weights * seq + 3 * layers * 4 * hidden * seq * (seq + 1) // 2)


LLAMA_1B = llama_step_flops(4, 4096, 2048, 8192, 16, 32, 8, 128_256)
# 24 cube cores at 1,800 MHz, each doing 16 x 16 x 16 multiply-adds a cycle.
PEAK_910B2 = 24 * 1.8e9 * 2 * 16**3


def copy_of_repository(target, links):
    """The symlinks are `kept`, or are `text` files, as some unzip tools and core.symlinks=false leave them."""
    for name in ("runner", "stages", "conf"):
        shutil.copytree(ROOT / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, target)
    for name in ("stages", "conf") if links == "text" else ():
        (target / "runner" / name).unlink()
        (target / "runner" / name).write_text(f"../{name}")
    return target


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def bare_python(folder, *first):
    """A Python that has this environment's packages, but not the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin/python", {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*map(str, first), *site.getsitepackages()]),
    }


@pytest.fixture
def installed(tmp_path):
    source, target = copy_of_repository(tmp_path / "source", "text"), tmp_path / "site"
    pip("install", "--no-deps", "--target", target, source)
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"runner", "bin"}
    return bare_python(tmp_path / "venv", target)


@pytest.mark.parametrize("links", ["kept", "text"])
def test_a_wheel_built_from_the_sdist_holds_every_file_once(tmp_path, links):
    source = copy_of_repository(tmp_path / "source", links)
    homes = {"runner": "runner", "stages": "runner/stages", "conf": "runner/conf"}
    expected = {
        f"{home}/{file.relative_to(source / folder)}"
        for folder, home in homes.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    } - set(homes.values())
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        assert sorted(name for name in wheel.namelist() if ".dist-info/" not in name) == sorted(expected)


def test_a_copy_without_symlinks_runs_from_its_folder_and_as_an_editable_install(tmp_path):
    source = copy_of_repository(tmp_path / "source", "text")
    # Its own packages come first, since an editable install of the checkout has a finder of the same name.
    python, environment = bare_python(
        tmp_path / "venv", sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"})
    )
    script = "import runner.stages.flops as m; from runner.__main__ import main; print(m.__file__); main(['--cfg=job'])"

    def shown_from(folder):
        return subprocess.check_output([python, "-c", script], cwd=folder, env=environment, text=True)

    inside = shown_from(source)
    assert inside.startswith(str(source / "stages/flops/__init__.py"))
    assert "name: tiny" in inside
    pip("--python", python, "install", "--no-deps", "--editable", source)
    assert shown_from(tmp_path) == inside


def test_the_main_job_from_a_wheel_with_no_accelerator_and_no_network(installed, tmp_path):
    python, environment = installed
    work = tmp_path / "我的 work"
    for name in ("conf", "stages"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise SystemExit('the user\\'s own package was imported')")
    environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "120"}
    (work / "runner.py").write_text("raise SystemExit('the user\\'s own runner.py was imported')")
    command = [python, tmp_path / "site/bin/mfu-runner", "+experiment=mfu_910b"]
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = work.glob("outputs/*/result.json")
    result = json.loads(path.read_text())
    assert [stage["status"] for stage in result["stages"]] == ["ok"] * 7
    assert (result["teardown"]["leaks"], result["peak"]) == ([], None)
    assert result["soc"] == {"name": "910B2", "present": False}
    assert (path.parent / "5_compile/timeline.jsonl").stat().st_size > 0

    stand_in, full = result["cases"]
    assert (stand_in["role"], stand_in["mfu"], stand_in["bound"]) == ("stand_in", None, None)
    assert stand_in["flops"]["model"] == llama_step_flops(1, 64, 128, 512, 2, 4, 2, 1024)
    assert stand_in["compile"]["compiled"]
    assert stand_in["seconds"]["median"] > 0
    assert (full["role"], full["seconds"], full["mfu"], full["flops"]["model"]) == ("bound_only", None, None, LLAMA_1B)
    assert full["bound"]["min_seconds"] == pytest.approx(LLAMA_1B / PEAK_910B2)
    predicted = full["prediction"]
    assert (stand_in["prediction"], predicted["soc"], predicted["fits"]) == (None, "910B2", True)
    assert (predicted["compiled"], predicted["fused"]) == (True, True)
    assert predicted["mfu"] == pytest.approx(LLAMA_1B / PEAK_910B2 / predicted["seconds"], rel=1e-3)
    assert done.stdout.index("PREDICTED on 910B2, not measured") < done.stdout.index("STAND-IN")
    for words in ("STAND-IN", "BOUND", "step time", "tokens/s", "peak memory", "compile time", str(path.parent)):
        assert words in done.stdout


@pytest.mark.cuda
def test_the_main_job_on_a_gpu_agrees_with_a_hand_calculation(run_command):
    outcome = run_command("+experiment=mfu_910b")
    assert outcome.exit_status == 0, outcome.output
    (case,) = outcome.result["cases"]
    assert (case["role"], case["compile"]["compiled"], case["bound"]["soc"]) == ("measured", True, "910B2")
    # NVIDIA's data sheet: the dense bf16 peak of the H100 SXM and the H200.
    if outcome.result["device"]["name"] in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"):
        assert case["mfu"] == pytest.approx(LLAMA_1B / case["seconds"]["median"] / 989.4e12, rel=1e-3)
    assert outcome.result["teardown"]["leaks"] == []
    assert (outcome.folder / "report.html").is_file()
