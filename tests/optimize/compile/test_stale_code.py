"""Each workload runs with one value of a variable, then with another, on one cache. Eager gives the right result."""

import pytest
import torch

from tests.optimize.compile import changing
from tests.optimize.compile.helpers import events, on

READ_BY_DYNAMO = [
    "variable",
    "presence_of_a_variable",
    "getenv",
    "attribute_of_a_global",
    "attribute_of_a_library",
    "key_of_a_table",
    "missing_key",
    "chosen_function",
    "class_attribute",
    "patched_class",
    "patched_torch_class",
]
READ_BELOW_DYNAMO = [
    "allowed_in_graph",
    "allowed_under_checkpoint",
    "function_under_checkpoint",
    "backward_of_an_op",
    "method_of_tensors",
    "tensor_subclass",
]


@pytest.fixture
def run_with(run_here, tmp_path, monkeypatch):
    monkeypatch.setattr(changing.PATCH, "monkeypatch", monkeypatch)

    def run(scale, workload, *overrides, backend="inductor"):
        if scale:
            monkeypatch.setenv(changing.VARIABLE, str(scale))
        step = (
            "forward" if workload in ("tensor_subclass", "decomposed", "lowered", "attention_backend") else "backward"
        )
        target = on(f"{changing.__name__}:{workload}", step, backend)
        outcome = run_here(*target, "dtype=fp32", f"compile.cache_dir={tmp_path / 'cache'}", *overrides)
        assert outcome.result["status"] == "ok", outcome.result["error"]
        return outcome

    return run


def generated_code(outcome):
    return "".join(file.read_text() for file in outcome.stage_folder("compile").glob("events/*/inductor_output.py"))


@pytest.mark.parametrize("workload", READ_BY_DYNAMO)
def test_an_artifact_serves_only_while_what_tracing_read_is_the_same(run_with, workload):
    runs = [run_with(scale, workload, "compile.strategy=aot", backend="eager") for scale in (None, 2, 2)]
    assert [events(run, "aot_cache_load")[0]["load_result"] for run in runs] == ["miss", "miss", "hit"]
    assert all(run.case["compile"]["check"]["passed"] for run in runs)


def test_only_a_value_that_tracing_read_matters_and_none_is_saved(run_with, monkeypatch, tmp_path):
    for scale, unread, result in ((3, "a", "miss"), (1.2345678, "a", "miss"), (1.2345678, "b", "hit")):
        monkeypatch.setenv("MFU_TEST_UNREAD", unread)
        outcome = run_with(scale, "getenv", "compile.strategy=aot", backend="eager")
        assert events(outcome, "aot_cache_load")[0]["load_result"] == result
    (record,) = tmp_path.glob("cache/**/aot/*.json")
    assert "1.2345678" not in record.read_text()


def test_an_artifact_that_holds_a_result_of_the_users_function_is_not_saved(run_with):
    for scale in (1, 2):
        outcome = run_with(scale, "constant_result", "compile.strategy=aot", backend="eager")
        assert "constant_scale" in events(outcome, "aot_artifact_save", "failed")[0]["error_message"]


@pytest.mark.parametrize("strategy", ["whole", "aot"])
@pytest.mark.parametrize("workload", READ_BELOW_DYNAMO)
def test_code_that_a_graph_only_names_is_traced_again(run_with, workload, strategy):
    runs = [run_with(scale, workload, f"compile.strategy={strategy}") for scale in (1, 2, 1)]
    assert all(run.case["compile"]["check"]["passed"] for run in runs)
    assert events(runs[2], "compiler_compile") == []


@pytest.mark.parametrize("strategy", ["whole", "aot"])
@pytest.mark.parametrize("workload", ["decomposed", "lowered"])
def test_a_users_part_of_inductor_runs_at_each_compile(run_with, workload, strategy):
    for scale in (2, 3):
        outcome = run_with(scale, workload, f"compile.strategy={strategy}", "compile.check=false")
        assert f"alpha={scale}" in generated_code(outcome)


@pytest.mark.parametrize("strategy", ["whole", "aot"])
def test_attention_gets_the_kernel_that_is_enabled_now(run_with, strategy):
    try:
        runs = [run_with(scale, "attention_backend", f"compile.strategy={strategy}") for scale in (1, 2)]
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
    assert ["flash_attention_for_cpu.default" in generated_code(run) for run in runs] == [True, False]
