import io
import re
from pathlib import Path

import pytest
from rich.console import Console

from runner import units
from runner.report.terminal import print_run
from runner.results.reader import open_stored
from tests.results.samples import case, compiled, count, five, job, operator, profiled_case, record, write_run


def printed(*cases, **fields):
    console = Console(file=io.StringIO(), width=140)
    print_run(record(*cases, **fields), Path("outputs/[run]"), console)
    return re.sub(r"[ │|]+", " ", console.file.getvalue())


def test_a_model_ends_with_its_figures_and_its_folder():
    output = printed(profiled_case(compile=compiled()))
    figures = ["step time 250 ms", "tokens/s 4,000", "achieved 400 TFLOP/s", "MFU 40.0%", "of ceiling 50.0%"]
    figures += ["peak memory 16.0 GiB", "compile time 12.0 s", "MEASURED on Chip One"]
    assert [figure for figure in figures if figure not in output] == []
    assert output.endswith("Folder: outputs/[run]\n")


def test_a_job_with_a_slow_step_shows_the_mean_behind_its_rates():
    assert "the rates use the mean, 200 ms" in printed(job([0.1, 0.1, 0.4]))
    assert "the mean" not in printed(job([0.1, 0.1, 0.1]))


def test_no_module_takes_more_than_the_whole_step():
    profiled = profiled_case()
    profiled["profile"]["modules"] = {"slow": {"seconds": 0.3}, "quick": {"seconds": 0.1}}
    assert "Most time: slow 75%, quick 25%" in printed(profiled)


def test_a_stand_in_and_a_bound_cannot_be_confused():
    output = printed(profiled_case(role="stand_in"), case("full", role="bound_only", flops=count()), kind="cpu")
    stand_in, bound = output.split("BOUND on chip1, not measured: full")
    assert "STAND-IN, measured on Chip One" in stand_in
    assert "MFU none" in stand_in
    assert "MEASURED" not in output
    assert "least step time ≥ 100 ms" in bound
    assert "250 ms" not in bound


def test_whatever_spoils_the_figures_is_said():
    spoilt = profiled_case(
        flops=count(uncounted=[{"op": "mine::gemm"}]),
        cpu_fallbacks=["aten::sort"],
        compile=compiled(compiled=False, reason="the recompile limit was hit"),
    )
    output = printed(
        spoilt,
        status="failed",
        error={"stage": "mine", "message": "[/bold] broke"},
        unavailable={"the compile timeline": "this torch has no a.b"},
        teardown={"clean": False, "leaks": ["environment FOO"]},
    )
    said = ["MFU ≥ 40.0%", "mine::gemm", "aten::sort", "not compiled: the recompile limit was hit"]
    said += ["failed in stage mine: [/bold] broke", "leak: environment FOO"]
    said += ["Left out: the compile timeline, because this torch has no a.b."]
    assert [words for words in said if words not in output] == []


def test_a_run_that_timed_nothing_shows_no_time():
    output = printed(case(flops=count()), presets={"asked": None, "detected": None})
    assert "NOT TIMED" in output
    assert "100 TFLOP" in output
    assert "step time" not in output


def test_a_suite_shows_the_metrics_asked_for():
    facts = {"baseline_seconds": five(8e-6), "metrics": ["latency", "speedup"], "peak_memory": 2**20}
    failed = operator("mm", 3, None, status="failed", reason="out of memory")
    output = printed(operator("add", 1, five(2e-6), **facts), operator("add", 2, five(8e-6), **facts), failed)
    assert "add bf16 1 2.00 µs 4.00x" in output
    assert "2 ok, 1 failed, geometric mean speed-up 2.00x" in output
    assert "mm bf16 3: failed: out of memory" in output
    assert "MiB" not in output


@pytest.mark.parametrize(
    ("unit", "value", "text"),
    [
        (units.seconds, 0.99996, "1.00 s"),
        (units.seconds, 0.09999, "100 ms"),
        (units.seconds, -2.5e-6, "-2.50 µs"),
        (units.exact_seconds, 0.3285, "328.5 ms"),
        (units.flop_rate, 1.979e15, "1,979 TFLOP/s"),
        (units.size, 3 * 2**29, "1.50 GiB"),
        (units.percent, 0.00004, "0.004%"),
    ],
)
def test_units(unit, value, text):
    assert unit(value) == text


@pytest.mark.parametrize("encoding", ["gbk", "ascii"])
def test_a_terminal_that_lacks_a_sign_gets_plain_ones(run_command, tmp_path, encoding):
    run = write_run(tmp_path / "run", case(seconds=five(2e-5)))
    output = run_command("compare", run, run, env={"PYTHONIOENCODING": encoding}).output
    assert "20.0 us" in output
    assert "\\" not in output


def test_a_run_ends_with_its_three_largest_findings(tmp_path):
    modules = {"layers.*.mlp": {"seconds": 0.15}, "head": {"seconds": 0.05}}
    found = profiled_case(matmul=0.1, idle=0.02, memory={"parts": {"activations": 3, "weights": 1}})
    found["profile"]["modules"] = modules
    console = Console(file=io.StringIO(), width=140)
    with open_stored(write_run(tmp_path / "run", found)) as stored:
        print_run(stored.runs[0].record, Path("run"), console)
    lines = console.file.getvalue().splitlines()
    assert {"Most time: layers.*.mlp 60%, head 20%", "Peak memory: activations 75%, weights 25%"} <= set(lines)
    assert lines[-4].startswith("1. Attention takes 32% of the step for 20% of its FLOPs (a fix may save 55.0 ms).")
    assert lines[-2].startswith("3. The device waits for the host")
