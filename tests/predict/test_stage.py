import json
import re
import subprocess
import sys

import pytest

from runner.devices.cpu import Cpu
from runner.errors import InputError
from runner.report.html import write_report

ONLY = "pipeline=[workload,flops,predict]"
TIMED = ("pipeline=[workload,flops,benchmark,predict]", "benchmark.iters=2", "benchmark.warmup=0")
TIMED += ("benchmark.metrics=[latency,peak_memory]", "benchmark.profile=false")
CALLABLE = ("workload=callable", "workload.target=tests.predict.models:reads_its_data")


def test_a_layout_is_predicted_with_no_ranks_and_never_looks_measured(run_here):
    layout = ("predict.chips=16", "distributed.tensor=2", "distributed.pipeline=2", "workload.accumulation=4")
    outcome = run_here(ONLY, "soc=910b2", *layout)
    case = outcome.case
    prediction = case["prediction"]
    assert (outcome.result["teardown"]["leaks"], case["seconds"], case["mfu"], case["losses"]) == ([], None, None, None)
    # 16 / (2 x 2) batches of 2 x 64 tokens, four times.
    assert (prediction["soc"], prediction["chips"], prediction["tokens"]) == ("910B2", 16, 4 * 128 * 4)
    assert prediction["low"] < prediction["seconds"] < prediction["high"]
    useful = 4 * case["flops"]["model"] / 16 / (24 * 1.8e9 * 8192)
    assert prediction["mfu"] * prediction["seconds"] == pytest.approx(useful, rel=0.01)
    assert sum(prediction["losses"].values()) + useful == pytest.approx(prediction["seconds"])
    assert min(prediction["losses"][name] for name in ("pipeline_bubble", "communication", "idle")) > 0
    assert sum(prediction["memory"]["parts"].values()) == prediction["peak_memory"]
    write_report(outcome.folder)
    page = (outcome.folder / "report.html").read_text()
    assert "PREDICTED on 16 x 910B2, not measured" in page
    assert "MEASURED" not in page


def test_the_error_is_given_only_for_the_chip_and_the_code_that_ran(run_here, tmp_path):
    (tmp_path / "soc").mkdir()
    here = {"defaults": ["h200", "_self_"], "name": "here", "kind": "cpu", "device_names": [Cpu().name]}
    (tmp_path / "soc/here.yaml").write_text(json.dumps(here))
    case = run_here(*TIMED, "soc=here", config_dir=tmp_path).case
    assert case["prediction"]["error"] == case["prediction"]["seconds"] / case["seconds"]["median"] - 1
    assert case["prediction"]["memory_error"] == case["prediction"]["peak_memory"] / case["peak_memory"] - 1
    for other in (["soc=h200"], ["soc=here", "predict.compiled=true"]):
        assert run_here(*TIMED, *other, config_dir=tmp_path).case["prediction"]["error"] is None


def test_what_cannot_be_predicted_never_fails_a_measured_run(run_here):
    outcome = run_here(*TIMED, "soc=h200", "predict.chips=3", "distributed.tensor=3")
    assert (outcome.exit_status, outcome.case["prediction"]) == (0, None)
    assert "No prediction: distributed.tensor=3 does not divide the 4 attention heads" in outcome.case["notes"][0]
    outcome = run_here(ONLY, "soc=h200", "predict.chips=3", "distributed.tensor=3")
    assert outcome.exit_status == 2


def test_a_step_that_needs_its_data_is_traced_on_the_device(run_here):
    assert run_here(ONLY, "soc=h200", *CALLABLE).case["prediction"]["seconds"] > 0


def test_a_prediction_needs_a_chip(run_here):
    assert "such as soc=910b2" in run_here(ONLY).result["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("predict.chips=6 distributed.tensor=4", "does not divide 6 ranks. .*predict.chips=8"),
        ("predict.chips=0", "predict.chips"),
        ("predict.virtual_stages=2", "Set distributed.pipeline too"),
        ("distributed.ranks=4 distributed.pipeline=2", "only predict it"),
    ],
)
def test_bad_settings_are_refused_at_once(run_here, settings, message):
    with pytest.raises(InputError, match=message):
        run_here(*settings.split())


def test_a_sweep_ranks_the_chips_with_no_triton_installed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    sweep = ["-m", "+experiment=mfu_910b", "soc=910b2,h200,910b4", "workload.config.num_hidden_layers=3", "device=cpu"]
    sweep += ["pipeline=[workload,predict]", "predict.fused=true", "workload.batch=8", "hydra.sweep.dir=sweep"]
    script = f'PYTHONPATH="$PWD:$PYTHONPATH" COLUMNS=200 {sys.executable} -m runner "$@"'
    output = subprocess.check_output(["sh", "-c", script, "sh", *sweep], cwd=tmp_path, text=True)
    assert re.search(r"the H200 is the fastest chip. In tokens/s: H200 ~[\d,]+, 910B2 ~[\d,]+, 910B4 ~", output)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/*/result.json")]
    assert [(each["cases"][1]["prediction"]["fused"], each["teardown"]["leaks"]) for each in results] == [
        (True, [])
    ] * 3
    assert "PREDICTED, not measured: tokens/s by soc" in (tmp_path / "sweep/report.html").read_text()


@pytest.mark.cuda
def test_on_a_gpu_the_eager_peak_is_within_a_percent_and_the_error_is_shown(run_command):
    model = ("workload=llama_1b", "workload.batch=1", "workload.config.num_hidden_layers=6")
    outcome = run_command(*model, *TIMED[:1], "benchmark.iters=3", "benchmark.metrics=[latency,mfu,peak_memory]")
    assert outcome.exit_status == 0, outcome.output
    if outcome.result["soc"]["present"]:
        assert abs(outcome.case["prediction"]["memory_error"]) < 0.01
        assert "error of the time" in outcome.output
    assert outcome.result["teardown"]["leaks"] == []
