import sys
from pathlib import Path

import pytest
from torch._dynamo.exc import RestartAnalysis
from torch._inductor import compile_fx

from tests.optimize.compile.helpers import events, on, succeeded

MODEL = """
import os, torch

SCALE = float(os.environ.get("MFU_TEST_SCALE", 1))

class Scaled(torch.nn.Module):
    def forward(self, x):
        return x.{function}() * SCALE + self.shift

def build(device, dtype, shift=0, rows=4):
    module = Scaled()
    module.shift = shift
    return module, (torch.linspace(0, 3, rows, dtype=dtype),)
"""


@pytest.fixture
def aot(run_here, tmp_path):
    def run(*overrides, function="sin", backend="aot_eager"):
        source = tmp_path / "aot_model.py"
        source.write_text(MODEL.format(function=function))
        for name in [name for name in sys.modules if name.startswith("aot_model")]:
            del sys.modules[name]
        settings = ["compile.strategy=aot", f"compile.cache_dir={tmp_path / 'cache'}", *overrides]
        return run_here(*on(f"{source}:build", backend=backend), *settings)

    return run


def load_of(outcome):
    succeeded(outcome)
    (line,) = events(outcome, "aot_cache_load")
    return line


def test_an_artifact_is_saved_and_then_loaded(aot):
    first, second = aot(), aot()
    assert (load_of(first)["reason"], load_of(second)["load_result"]) == ("file_not_found", "hit")
    assert events(first, "aot_artifact_save")[0]["save_result"] == "saved"
    assert events(second, "aot_compile") == []


def test_a_changed_forward_is_compiled_again(aot):
    aot()
    line = load_of(aot(function="tanh"))
    assert line["reason"] == "cache_entry_load_miss"
    assert "the source of aot_model" in line["detail"]


def test_a_changed_constant_attribute_or_shape_is_compiled_again(aot, monkeypatch):
    aot()
    assert load_of(aot("workload.arguments.shift=1"))["load_result"] == "miss"
    assert load_of(aot("workload.arguments.rows=5"))["load_result"] == "miss"
    monkeypatch.setenv("MFU_TEST_SCALE", "2")
    assert load_of(aot())["load_result"] == "miss"


def test_a_dynamic_artifact_serves_other_lengths(aot):
    aot("compile.dynamic=true", backend="inductor")
    assert load_of(aot("compile.dynamic=true", "workload.arguments.rows=7", backend="inductor"))["load_result"] == "hit"


def test_a_damaged_artifact_is_a_miss(aot):
    artifact = Path(load_of(aot())["aot_path"])
    artifact.write_bytes(artifact.read_bytes()[:-9])
    assert load_of(aot())["reason"] == "cache_entry_load_miss"
    artifact.with_suffix(".json").unlink()
    assert load_of(aot())["reason"] == "source_meta_missing"


def test_an_artifact_that_cannot_be_saved_still_runs(aot):
    artifact = Path(load_of(aot())["aot_path"])
    artifact.unlink()
    artifact.mkdir()
    outcome = aot()
    succeeded(outcome)
    assert events(outcome, "aot_artifact_save", "failed")[0]["save_result"] == "failed"


def test_a_graph_break_is_a_clear_failure(run_here):
    assert "needs a single graph" in run_here(*on("with_break"), "compile.strategy=aot").case["reason"]


@pytest.mark.parametrize(("retries", "status"), [(2, "ok"), (1, "failed")])
def test_a_restart_is_retried_a_bounded_number_of_times(run_here, tmp_path, monkeypatch, retries, status):
    restarts = [RestartAnalysis(restart_reason="asked to")] * 2

    passes = compile_fx._recursive_joint_graph_passes

    def restart_twice(*args, **kwargs):
        if restarts:
            raise restarts.pop()
        return passes(*args, **kwargs)

    monkeypatch.setattr(compile_fx, "_recursive_joint_graph_passes", restart_twice)
    settings = ["compile.strategy=aot", f"compile.aot_retries={retries}", f"compile.cache_dir={tmp_path}"]
    outcome = run_here(*on("product", backend="inductor"), *settings)
    assert outcome.result["status"] == status
    (line,) = events(outcome, "aot_compile", "after" if status == "ok" else "failed")
    assert (line["max_retries"], line["retry_count"], line["retried"]) == (retries, retries, True)


def test_a_transformers_model_is_saved_and_loaded(run_here, tmp_path):
    llama = ["workload=tiny", "workload.step=backward", "pipeline=[workload,compile]", "compile.backend=eager"]
    runs = [run_here(*llama, "compile.strategy=aot", f"compile.cache_dir={tmp_path}") for _ in range(2)]
    assert [load_of(outcome)["load_result"] for outcome in runs] == ["miss", "hit"]
