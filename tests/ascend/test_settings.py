"""Each setting, read back from torch_npu's own config. It reads its variables once, so each run is a process."""

import json
import logging
import os

import pytest

from runner.optimize.inductor.ascend_settings import PLACES
from tests.ascend.stand_in import environment

# Our key: a value that is not torch_npu's default, and its name there.
FLIPPED = {
    "cube_cores": (10, "num_cube_core"),
    "vector_cores": (20, "num_vector_core"),
    "unified_buffer_bytes": (131072, "ub_size"),
    "nddma": (True, "nddma_switch"),
    "inplace_buffers": (False, "enable_inplace_buffers"),
    "check_accuracy": (True, "check_accuracy"),
    "auto_fallback": (False, "auto_fallback"),
    "fallback_warning": (True, "fallback_warning"),
    "fx_graph_folder": ("graphs", "traced_fx_graph_cache"),
    "catlass_folder": ("/opt/catlass", "catlass.catlass_dir"),
    "catlass_most_configs": (3, "catlass.catlass_max_profiling_configs"),
    "catlass_least_gemm_size": (64, "catlass.catlass_backend_min_gemm_size"),
    "catlass_ignore_in_standard_mm": (False, "catlass.catlass_ignore_gemm_in_standard_mm"),
    "catlass_epilogue_fusion": (True, "catlass.catlass_epilogue_fusion_enable"),
    "catlass_bench_by_profiling": (True, "catlass.catlass_bench_use_profiling"),
    "catlass_debug_info": (True, "catlass.enable_debug_info"),
    "catlass_test_runner": (True, "catlass.generate_test_runner"),
    "aggressive_autotune": (True, "aggresive_autotune"),
    "fast_autotune": (True, "fasta_autotune"),
    "fast_autotune_method": ("SampleStack", "fasta_autotune_method"),
    "precompile_threads": (5, "precompile_thread_num"),
    "cost_model": (True, "enable_costmodel_prefilter"),
    "cost_model_ratio": (0.5, "costmodel_ratio"),
    "group_autotune": (True, "enable_symbolic_shape_group_autotune"),
    "welford": (True, "enable_welford"),
    "layernorm_v4": (True, "enable_layernorm_v4"),
    "fast_gelu": (True, "enable_fast_gelu"),
    "fast_launch": (True, "enable_fast_launch"),
    "matmul_triton": (True, "enable_matmul_triton"),
    "fused_matmul_relu": (True, "enable_fused_matmul_relu"),
    "multi_slice_concat": (True, "enable_multi_slice_concat"),
    "grad_matmul_transpose": (True, "enable_grad_matmul_transpose_opt"),
    "grouped_matmul_fusion": (True, "enable_grouped_matmul_fusion"),
    "embedding_lowering": (False, "allow_embedding_lowering"),
    "embedding_backward_lowering": (True, "allow_embedding_dense_backward_lowering"),
    "fallback_list": ("allfallback", "enable_full_lowering_fallback"),
    "skip_graph_cpu_input_check": (True, "disable_cpu_input_check"),
}


@pytest.fixture
def settle(run_command, tmp_path):
    """The outcome, its rows by key, and the settings as a later stage found them."""

    def run(*overrides, exported=None, **chip):
        seen = tmp_path / "seen.json"
        workload = ("workload=callable", "workload.target=tests.optimize.inductor.probe:build")
        stages = ("pipeline=[inductor,workload]", *workload, f"workload.arguments.into={seen}")
        outcome = run_command(*stages, *overrides, env=environment(**chip) | (exported or {}))
        if outcome.exit_status:
            return outcome, None, None
        assert outcome.result["teardown"]["leaks"] == []
        rows = {row["key"].removeprefix("ascend."): row for row in outcome.facts("inductor")["settings"]}
        return outcome, rows, json.loads(seen.read_text())

    return run


def test_every_setting_reaches_torch_npu(settle):
    typed = [f"{key}={json.dumps(value)}" for key, (value, _) in FLIPPED.items()]
    typed += ["catlass_ops=[mm]", "log_level=error", "tolerance='ATOL=0.25, rtol=1e-2'", "comprehensive_padding=true"]
    exported = {"TORCHINDUCTOR_COMPILE_THREADS": "4", "INDUCTOR_ASCEND_AUTO_FALLBACK": "1"}
    outcome, rows, seen = settle("inductor=ascend", *(f"inductor.ascend.{each}" for each in typed), exported=exported)
    assert outcome.exit_status == 0, outcome.output
    theirs, options = seen["torch_npu"], seen["options"]
    assert {key: type(value)(theirs[name]) for key, (value, name) in FLIPPED.items()} == {
        key: value for key, (value, _) in FLIPPED.items()
    }
    assert (theirs["catlass.catlass_enabled_ops"], theirs["log_level"]) == ("mm", logging.ERROR)
    assert list(theirs["acc_comp_tol"].values()) == [{"rtol": 0.01, "atol": 0.25}] * 4
    assert rows["auto_fallback"].items() >= {"old": True, "new": False, "why": "user", "took_effect": True}.items()
    # Coupled, and then one that the import overwrites.
    assert theirs["dump_fx_graph"]
    assert (seen["environment"]["ENABLE_PRINT_UB_BITS"], options["compile_threads"]) == ("1", 1)
    assert (options["triton.slow_path_cudagraph_asserts"], options["inplace_buffers"]) == (False, False)
    assert options["comprehensive_padding"] is True


def test_on_an_a3_the_profile_follows_the_chip_and_not_the_preset(settle):
    exported = {"INDUCTOR_ASCEND_CHECK_ACCURACY": "0", "INDUCTOR_INDIRECT_MEMORY_MODE": "simt_only"}
    exported |= {"INDUCTOR_ASCEND_AGGRESSIVE_AUTOTUNE": "yes", "TORCHNPU_PRECOMPILE_THREADS": ""}
    outcome, rows, seen = settle("inductor=ascend", "soc=950PR_9589", exported=exported, soc="Ascend910_9391", cubes=24)
    result, theirs = outcome.result, seen["torch_npu"]
    assert (result["device"]["soc_version"], result["presets"]["detected"]["name"]) == (250, "910_9391")
    assert result["soc"] == {"name": "950PR_9589", "present": False}
    assert (theirs["num_vector_core"], theirs["ub_size"], theirs["nddma_switch"]) == (48, 196608, False)
    assert outcome.facts("inductor")["derived"]["settings"]["unified_buffer_bytes"] == 262144
    assert theirs["precompile_thread_num"] == max(1, os.cpu_count() // 2)
    # Left to itself, torch_npu takes the first for on and the second for off.
    assert not theirs["check_accuracy"]
    assert theirs["aggresive_autotune"]
    assert (rows["check_accuracy"]["why"], rows["check_accuracy"]["note"]) == (
        "environment",
        "INDUCTOR_ASCEND_CHECK_ACCURACY=0",
    )
    assert (theirs["inductor_indirect_memory_mode"], rows["indirect_memory_mode"]["took_effect"]) == (None, False)
    assert (rows["npu_indexing"]["took_effect"], rows["npu_indexing"]["note"]) == (
        False,
        "torch_npu 2.13.0 has no such setting",
    )
    profile = {"triton.unique_kernel_names": True, "allow_buffer_reuse": False, "trace.enabled": True}
    profile |= {"fallback_random": True, "comprehensive_padding": False, "inplace_buffers": True}
    assert seen["options"].items() >= profile.items()
    assert theirs["acc_comp_tol"]["torch.bfloat16"] == {"rtol": 1.6e-2, "atol": 1e-5}


def test_a_950_has_its_own_rules(settle):
    mode = "inductor.ascend.indirect_memory_mode=simt_template"
    outcome, rows, seen = settle("inductor=ascend", mode, soc="Ascend950PR_9589", cubes=32)
    theirs = seen["torch_npu"]
    assert outcome.result["soc"] == {"name": "950PR_9589", "present": True}
    assert (theirs["ub_size"], theirs["nddma_switch"], theirs["num_vector_core"]) == (262144, True, 64)
    assert theirs["inductor_indirect_memory_mode"] == "simt_template"
    assert (rows["indirect_memory_mode"]["old"], rows["nddma"]["why"]) == ("simd_simt_mix", "SoC rule")
    assert (rows["store_in_cat"]["new"], rows["largest_cat_per_kernel"]["new"]) == (False, 4096)


def test_the_defaults_that_we_record_as_old_are_torch_npus(settle):
    # Also a 950 that has no preset of its own, and that gets no other part's peak.
    outcome, rows, _ = settle(soc="Ascend950DT_9572", cubes=28)
    detected = outcome.result["presets"]["detected"]
    assert (detected["name"], detected["peak"]) == ("950", {})
    by_chip_or_host = {"nddma", "indirect_memory_mode", "precompile_threads", "catlass_folder", "log_level"}
    names = [name for name in rows.keys() & PLACES.keys() - by_chip_or_host if PLACES[name].variable]
    assert len(names) > 25
    assert {name: rows[name]["new"] for name in names} == {name: PLACES[name].default for name in names}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("static_mode=true", "torch_npu 2.13.0 has no such setting"),
        ("indirect_memory_mode=simt_only", "needs a 950"),
        ("cube_cores=24 vector_cores=48", "at most 20 cube cores"),
    ],
)
def test_what_cannot_hold_is_bad_input(settle, settings, message):
    outcome, _, _ = settle(*(f"inductor.ascend.{each}" for each in settings.split()))
    assert (outcome.exit_status, message in outcome.result["error"]["message"]) == (2, True), outcome.output


def test_a_value_that_does_not_read_back_fails_the_run(settle, tmp_path):
    (tmp_path / "early.py").write_text(
        "from dataclasses import dataclass\nfrom runner.pipeline import Stage\n\n"
        "@dataclass\nclass Early(Stage):\n    def run(self, run, folder):\n"
        "        with run.importing('early'):\n            run.device.load_compiler()\n"
    )
    too_late = ("early._target_=early.Early", "pipeline=[early,inductor,workload]", "inductor.ascend.fast_gelu=true")
    outcome, _, _ = settle(*too_late)
    assert outcome.exit_status == 1
    assert "inductor.ascend.fast_gelu should be True (user) but reads False" in outcome.result["error"]["message"]
