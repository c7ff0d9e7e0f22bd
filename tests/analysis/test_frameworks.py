"""The expected counts follow the formulas in verl's flops_counter.py and MindSpeed-LLM's qwen3_flops.py."""

from dataclasses import asdict

import pytest
from rich.console import Console

from runner.analysis.answers import derive
from runner.config.composer import Composer
from runner.report.terminal import print_run
from runner.results.result import result_from_json

PRESETS = {soc.name: asdict(soc) for soc in Composer().presets}
SECONDS = 1.0


@pytest.fixture
def timed_on(run_here):
    counted = run_here("workload=llama_1b", "workload.step=train", "workload.on_cpu=full", "pipeline=[workload,flops]")

    def answers(chip, **case):
        cases = [counted.case | {"seconds": {"median": SECONDS}} | case]
        result = result_from_json(counted.result | {"presets": {"detected": PRESETS[chip]}, "cases": cases})
        derive(result)
        return result

    return answers


def test_each_framework_has_its_own_count_and_peak(timed_on, tmp_path):
    tokens, squares = 4 * 4096, 4 * 4096**2
    weights = 16 * (3 * 2048 * 8192 + 2048 * (2 * 2048 + 2 * 512)) + 2 * 128256 * 2048
    attention = 6 * squares * 64 * 32 * 16
    result = timed_on("910B3")
    printed = {name: each.mfu for name, each in result.cases[0].mfu_by_framework.items()}
    expected = {"verl": 6 * weights * tokens + attention, "MindSpeed-LLM": 6 * weights * tokens + 2 * attention}
    assert printed == pytest.approx({name: flops / SECONDS / 354e12 for name, flops in expected.items()}, rel=1e-4)
    console = Console(record=True, width=200)
    print_run(result, tmp_path, console)
    (line,) = (line for line in console.export_text().splitlines() if "MFU as in verl" in line)
    assert "45.3%" in line and "354" in line


def test_only_a_peak_that_differs_is_shown(timed_on):
    shown = {
        chip: list(timed_on(chip).cases[0].mfu_by_framework) for chip in PRESETS if "bf16" in PRESETS[chip]["peak"]
    }
    assert shown["910B2"] == shown["H200"] == shown["A100"] == []
    assert shown["910_9372"] == shown["H100_PCIe"] == ["verl"]
    assert timed_on("910B3", work={"kind": "operator"}).cases[0].mfu_by_framework == {}
