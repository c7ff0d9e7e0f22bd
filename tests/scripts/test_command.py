"""`python -m runner measure` and `workload=script`, with real processes, signals and launchers."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from runner.devices.cpu import Cpu
from runner.errors import InputError
from runner.scripts.settings import Script
from tests.conftest import Outcome
from tests.scripts.programs import gpt

GPT = Path(gpt.__file__)
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
MEASURE = ["-m", "runner", "measure", "hydra.run.dir=out"]
CALLS = """
import itertools, sys, time, torch
model = torch.nn.Linear(8, 8)
for step in itertools.islice(itertools.count(), int(sys.argv[1])):
    model(torch.ones(1, 8))
    time.sleep(0.002)
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "calls.py").write_text(CALLS)

    def run(*args, **options):
        return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=600, **options)

    return run


def stored(folder="out"):
    return Outcome(Path(folder), 0)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_plain_loop_computes_the_same_bits(python, device):
    job = [GPT, "--steps=30", "--accumulate=2", "--pause=10", "--wait=0.01", "--varies", "--recomputes", "--amp"]
    bare, measured = python(*job, "--device", device), python(*MEASURE, "--", *job, "--device", device)
    assert (measured.returncode, measured.stdout) == (0, bare.stdout) and "digest" in bare.stdout
    assert "MEASURED" in measured.stderr and Path("out/report.html").exists()
    case = stored().case
    assert len(case["steps"]) >= 15 and not {11, 21} & {step["number"] for step in case["steps"]}
    assert all(step["flops"] == 2 * gpt.flops(gpt.length_at(step["number"], True)) for step in case["steps"])
    assert case["flops"]["by_dtype"].keys() == {"bf16"} and case["flops"]["by_phase"]["recompute"]
    assert case["job"]["input_wait"] >= 0.019 and case["job"]["parts"]["evaluation"] >= 3 * 0.05
    assert case["job"]["parts"]["checkpoint"] >= 2 * 0.05
    assert "gpt.py" in [Path(file).name for file in stored().result["sources"]]


@pytest.mark.parametrize(
    ("device", "options"),
    [("cpu", "{max_fusion_size:7}"), pytest.param("cuda", "{triton.cudagraphs:true}", marks=pytest.mark.cuda)],
)
def test_inductor_takes_its_settings_and_a_known_peak_gives_an_mfu(python, device, options):
    Path("soc").mkdir()
    name = json.dumps(Cpu().name)
    figure = "{value: 1.0e+13, source: a test}"
    Path("soc/host.yaml").write_text(f"name: host\nkind: cpu\ndevice_names: [{name}]\npeak: {{fp32: {figure}}}\n")
    Path("job.py").write_text(
        "import torch\n"
        f"model = torch.compile(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).to('{device}'))\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "print(torch._inductor.config.max_fusion_size == 7 or torch._inductor.config.triton.cudagraphs)\n"
        "while True:\n"
        f"    model(torch.ones(8, 64, device='{device}')).sum().backward(); optimizer.step(); optimizer.zero_grad()\n"
    )
    done = python(*MEASURE, "--config-dir=.", f"inductor.options={options}", "workload.steps=10", "--", "-m", "job")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    case = stored().case
    assert stored().facts("inductor")["settings"] and [step["flops"] for step in case["steps"]] == [4 * 8 * 64**2] * 10
    peak = 1e13 if device == "cpu" else case["peak_flops"]
    assert case["mfu"] == pytest.approx(10 * 4 * 8 * 64**2 / sum(step["seconds"] for step in case["steps"]) / peak)
    assert case["wall_mfu"] == pytest.approx(case["job"]["steps"] * 4 * 8 * 64**2 / case["job"]["seconds"] / peak)


def test_arguments_input_output_and_the_exit_status_pass_through(python):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('their own sitecustomize')")
    Path("echo.py").write_text("import sys\nprint(__name__, sys.argv, sys.path, input())\nsys.exit(7)")
    job = ["echo.py", "--", "a b", "${x}", "", "3e-4", "007", "'", "\\${y}", "-h"]
    environment = {**os.environ, "PYTHONPATH": f"{Path('site').resolve()}:{os.environ['PYTHONPATH']}"}
    bare, measured = (python(*start, *job, input="typed", env=environment) for start in ([], [*MEASURE, "--"]))
    assert (measured.returncode, measured.stdout) == (7, "their own sitecustomize\n" + bare.stdout)
    assert stored().result["error"]["message"] == "The script exited with status 7."


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_script_once(python, send):
    Path("job.py").write_text(
        "import signal, time\ngot = []\nsignal.signal(signal.SIGINT, lambda *_: got.append(1))\n"
        "time.sleep(0.5); print(flush=True)\nwhile not got: time.sleep(0.01)\ntime.sleep(1)\n"
        "print(len(got), flush=True); signal.raise_signal(signal.SIGTERM)"
    )
    command = [sys.executable, *MEASURE, "--", "job.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, text=True) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("1\n", -signal.SIGTERM)
    assert stored().result["status"] == "interrupted"


def test_a_killed_job_keeps_its_figures_and_leaves_no_process(python):
    with subprocess.Popen([sys.executable, *MEASURE, "--", "calls.py", "1000000"]) as process:
        try:
            wait_until(lambda: Path("out/result.json").exists() and any(c["steps"] for c in stored().result["cases"]))
            children = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children))
    assert (stored().result["status"], stored().case["flops"]["model"]) == ("running", 128)


@pytest.mark.parametrize(
    ("shard", "command"), [("ddp", [*TORCHRUN, *MEASURE, "--"]), ("fsdp2", [*MEASURE, "--", *TORCHRUN])]
)
def test_ranks_give_one_result_that_names_the_straggler(python, shard, command):
    job = [GPT, "--shard", shard, "--wait=0.15", "--slow-rank=1"]
    done = python(*command, *job)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == sorted(python(*TORCHRUN, *job).stdout.splitlines())
    case = stored().case
    assert stored().result["device"]["count"] == 2 and case["flops"]["model"] == 2 * gpt.flops(16)
    assert {(step["flops"], step["tokens"]) for step in case["steps"]} == {(2 * gpt.flops(16), 2 * 2 * 16)}
    assert case["straggler"]["rank"] == 1


def test_secrets_are_masked_and_rerun_asks_first(python):
    secrets = {"--hf_token": "0a1b2c3d4e5f", "--password": "abc", "-api-key": "s3cr3t-value"}
    Path("job.py").write_text("open('ran', 'a').write('x')")
    words = [word for pair in secrets.items() for word in pair]
    python(*MEASURE, "--", "job.py", *words, "--wandb.api_key=an0ther-0ne", "--tokenizer", "gpt2")
    python("-m", "runner", "archive", "out", "--output", "out.zip")
    with zipfile.ZipFile("out.zip") as archive:
        texts = [archive.read(name).decode() for name in archive.namelist()]
    for text in [*texts, *(file.read_text() for file in Path("out").rglob("*.*") if file.is_file())]:
        assert not any(secret in text for secret in ("0a1b2c3d4e5f", "- abc", '"abc"', "s3cr3t-value", "an0ther-0ne"))
    assert stored().result["config"]["workload"]["command"][-2:] == ["--tokenizer", "gpt2"]
    refused = python("-m", "runner", "rerun", "out.zip", "--run-command")
    assert refused.returncode == 2 and "job.py --hf_token '<masked>'" in refused.stderr

    python("-m", "runner", "measure", "hydra.run.dir=plain", "--", "job.py", "a b", "${x}")
    shown = python("-m", "runner", "rerun", "plain")
    assert shown.returncode == 2 and "job.py 'a b' '${x}'" in shown.stderr and Path("ran").read_text() == "xx"
    python("-m", "runner", "rerun", "plain", "--run-command")
    assert Path("ran").read_text() == "xxx"


def test_a_script_is_swept_repeated_and_compared(python):
    Path("job.py").write_text(CALLS.replace("int(sys.argv[1])", "12").replace("1, 8", "int(sys.argv[1][7:]), 8"))
    sweep = ["workload=script", "workload.command=[job.py]", "workload.arguments.rows=1,3", "hydra.sweep.dir=out"]
    done = python("-m", "runner", "-m", *sweep, "repeats=2")
    assert done.returncode == 0, done.stdout + done.stderr
    cases = [stored(file.parent).case for file in sorted(Path("out").glob("*/result.json"))]
    assert [(case["flops"]["model"], len(case["seconds"]["repeats"])) for case in cases] == [(128, 2), (384, 2)]
    compared = python("-m", "runner", "compare", "out", "--axis", "workload.arguments.rows")
    assert "model FLOPs 128 -> 384" in compared.stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["calls.py"], "after `--`"),
        (["--", "CUDA_VISIBLE_DEVICES=0", "python", "calls.py"], "an environment variable before mfu-runner"),
        (["--", "cals.py"], "no script or program cals.py"),
        (["dtype=fp16", "--", "calls.py"], "dtype would have no effect"),
        (["compile.strategy=regional", "--", "calls.py"], "would have no effect"),
        (["workload.steps=0", "--", "calls.py"], "workload.steps must be from 1"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(python, words, said):
    done = python(*MEASURE, *words)
    assert done.returncode == 2 and said in done.stderr and not Path("out").exists()


def test_a_formula_and_a_callback_by_name_and_a_sharded_checkpoint(python):
    Path("mine.py").write_text(
        "def kernel(x): return x\ndef formula(x): return 1000\ndef log(figures): print('step', figures['step'])"
    )
    saving = "    mine.kernel(torch.ones(1))\n    if step == 9: dcp.save(model.state_dict(), checkpoint_id='saved')"
    Path("job.py").write_text(f"import mine, torch.distributed.checkpoint as dcp\n{CALLS}{saving}")
    settings = ["flops.hooks=[{target:'mine:kernel',formula:'mine:formula'}]", "workload.callback=mine:log"]
    done = python(*MEASURE, *settings, "workload.every=0", "--", "job.py", "14")
    assert done.returncode == 0 and "step 14" in done.stdout, done.stderr
    assert stored().case["flops"]["model"] == 128 + 1000 and stored().case["job"]["parts"]["checkpoint"]


def test_a_timeout_ends_the_job(python):
    assert python(*MEASURE, "timeout=0.5", "--", "-c", "import time; time.sleep(100)").returncode == 1
    assert stored().result["status"] == "timeout"


def test_a_job_keeps_a_module_of_its_own_named_runner(python):
    Path("job").mkdir()
    Path("job/runner.py").write_text("print('theirs')")
    Path("job/train.py").write_text("import torch, runner")
    done = python(*MEASURE, "--", "job/train.py")
    assert (done.returncode, done.stdout) == (0, "theirs\n") and "module of its own named runner" in done.stderr


def test_a_shell_script_needs_no_execute_bit_and_a_notebook_is_told_the_way(tmp_path):
    (tmp_path / "run.sh").write_text('echo "got $1"')
    assert subprocess.check_output(Script([str(tmp_path / "run.sh"), "this"]).argv()) == b"got this\n"
    (tmp_path / "train.ipynb").write_text("{}")
    with pytest.raises(InputError, match=r"api\.measure"):
        Script([str(tmp_path / "train.ipynb")])
