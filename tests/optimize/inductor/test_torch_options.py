import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.optimize.inductor import torch_options
from runner.optimize.inductor.changes import as_data
from runner.pipeline import UndoLog

WORKLOAD = ("pipeline=[inductor,workload]", "workload=callable", "workload.target=tests.optimize.inductor.probe:build")


@pytest.fixture
def settle(run_here):
    """The outcome, its rows by key, and torch's options as the workload saw them."""
    from tests.optimize.inductor import probe

    def run(*overrides, **options):
        outcome = run_here(*WORKLOAD, *overrides, **options)
        return outcome, {row["key"]: row for row in outcome.facts("inductor").get("settings", [])}, dict(probe.SEEN)

    return run


def brief(row):
    return row["old"], row["new"], row["why"], row["took_effect"]


def test_the_default_profile_changes_nothing(settle):
    before = torch._inductor.config.get_config_copy()
    _, rows, seen = settle()
    assert [row for row in rows.values() if row["why"] != "environment"] == []
    assert seen["options"] == before


def test_options_hold_during_the_run_and_are_undone(settle):
    typed = ("options.epilogue_fusion=false", "options.cpp.threads=3", "dynamo.recompile_limit=3")
    outcome, rows, seen = settle(
        *(f"inductor.{each}" for each in typed), "inductor.functorch.activation_memory_budget=0"
    )
    assert (seen["options"]["epilogue_fusion"], seen["options"]["cpp.threads"]) == (False, 3)
    assert (seen["dynamo"]["recompile_limit"], seen["functorch"]["activation_memory_budget"]) == (3, 0.0)
    assert brief(rows["options.epilogue_fusion"]) == (True, False, "user", True)
    assert (torch._inductor.config.epilogue_fusion, torch._dynamo.config.recompile_limit) == (True, 8)
    assert outcome.result["teardown"]["clean"]
    assert json.loads((outcome.stage_folder("inductor") / "settings.json").read_text()) == outcome.facts("inductor")


def test_yaml_may_nest_or_dot_and_name_an_object(settle, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "inductor:\n  options:\n    cpp.threads: 2\n    triton: {cudagraphs: true}\n"
        "    post_grad_fusion_options: {batch_aten_add: {}}\n    joint_custom_pre_pass: 'builtins:print'\n"
    )
    _, rows, seen = settle("+experiment=mine", config_dir=tmp_path)
    assert seen["options"]["post_grad_fusion_options"] == {"batch_aten_add": {}}
    assert (seen["options"]["joint_custom_pre_pass"], seen["options"]["cpp.threads"]) == (print, 2)
    assert brief(rows["options.triton.cudagraphs"]) == (False, True, "user", False)
    assert "cpu" in rows["options.triton.cudagraphs"]["note"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("options.max_autotun=true", "Did you mean 'inductor.options.max_autotune'"),
        ("dynamo.recompile_limt=1", "Did you mean 'inductor.dynamo.recompile_limit'"),
        ("options.triton=true", "Unknown option"),
        ("options.epilogue_fusion=no", "takes bool, not 'no'"),
        ("options.cpp.threads=true", "takes int, not True"),
        ("options.cpu_backend=fortran", "'cpp'"),
    ],
)
def test_a_wrong_option_is_bad_input(settle, override, message):
    outcome, _, _ = settle("inductor.options.fallback_random=true", f"inductor.{override}")
    assert outcome.exit_status == 2
    assert message in outcome.result["error"]["message"]
    assert outcome.result["teardown"]["clean"]


def test_max_autotune_is_torchs_own_mode_and_the_user_wins(settle):
    _, rows, seen = settle("inductor=max-autotune")
    mode = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    assert {key: row["new"] for key, row in rows.items() if row["why"] == "preset"} == {
        f"options.{name}": value for name, value in mode.items()
    }
    assert seen["options"].items() >= mode.items()
    _, rows, seen = settle("inductor=max-autotune", "inductor.options.max_autotune=false")
    assert (rows["options.max_autotune"]["why"], seen["options"]["max_autotune"]) == ("user", False)


def test_a_profile_may_name_what_this_torch_lacks(settle):
    outcome, rows, _ = settle("inductor.profile.options.from_another_release=1")
    assert (outcome.exit_status, rows["options.from_another_release"]["took_effect"]) == (0, False)


def test_the_ascend_profile_leaves_another_device_alone(settle):
    _, _, plain = settle()
    _, rows, seen = settle("inductor=ascend", "inductor.ascend.check_accuracy=true")
    assert seen == plain
    assert not [key for key, row in rows.items() if row["took_effect"] and row["why"] != "environment"]
    assert rows["ascend.allow_buffer_reuse"]["note"] == "the profile is for npu"


def test_unless_it_is_asked_for(settle):
    _, _, seen = settle("inductor=ascend", "inductor.ascend.allow_buffer_reuse=false")
    assert (seen["options"]["allow_buffer_reuse"], seen["options"]["fallback_random"]) == (False, False)
    outcome, _, seen = settle("inductor=ascend", "inductor.profile.device=null")
    assert (seen["options"]["allow_buffer_reuse"], seen["options"]["fallback_random"]) == (False, True)
    assert seen["options"]["trace.debug_dir"] == str(outcome.stage_folder("inductor"))


def test_an_absent_chip_gives_derived_settings(settle):
    derived = settle("inductor=ascend", "soc=950PR_9589")[0].facts("inductor")["derived"]
    assert derived["soc"] == "950PR_9589"
    assert derived["settings"].items() >= {"vector_cores": 64, "unified_buffer_bytes": 262144, "nddma": True}.items()


def test_exported_variables_beat_a_profile_and_yield_to_the_user(run_command):
    exported = {
        "TORCHINDUCTOR_MAX_AUTOTUNE": "0",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",  # outranks even an assignment, inside torch
        "TORCHINDUCTOR_COMPILE_THREADS": "3",
    }
    outcome = run_command(
        *WORKLOAD, "device=cpu", "inductor=max-autotune", "inductor.options.fx_graph_cache=true", env=exported
    )
    rows = {row["key"]: row for row in outcome.facts("inductor")["settings"]}
    assert brief(rows["options.max_autotune"])[1:] == (False, "environment", True)
    assert rows["options.compile_threads"]["note"] == "TORCHINDUCTOR_COMPILE_THREADS=3"
    assert brief(rows["options.fx_graph_cache"]) == (False, True, "user", True)
    assert outcome.result["teardown"]["clean"]


def test_the_debug_profile_writes_a_trace_into_the_stages_folder(run_here, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = run_here(*WORKLOAD, "pipeline=[inductor,workload,compile]", "inductor=debug", "dtype=fp32")
    assert list(outcome.stage_folder("inductor").glob("**/output_code.py"))
    assert list(tmp_path.iterdir()) == [outcome.folder]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_plain_option_of_torch_accepts_its_own_value():
    plain = {key: torch_options.read(key) for key in torch_options.known_keys()}
    plain = {key: value for key, value in plain.items() if as_data(value) == value}
    assert len(plain) > 500
    assert {key: torch_options.convert(key, value) for key, value in plain.items()} == plain


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["options.cpp.threads", "dynamo.recompile_limit"]), st.integers(1, 99))))
def test_any_series_of_writes_is_undone(writes):
    before = {key: torch_options.read(key) for key, _ in writes}
    with UndoLog() as undo:
        for key, value in writes:
            torch_options.write(key, value, undo)
        assert {key: torch_options.read(key) for key in before} == dict(writes)
    assert {key: torch_options.read(key) for key in before} == before
