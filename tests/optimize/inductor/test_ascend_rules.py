"""What needs no torch_npu. tests/ascend/test_settings.py reads the values back from it."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import InputError
from runner.optimize.inductor import ascend_rules as rules
from runner.optimize.inductor.ascend_settings import PLACES, parse_tolerance
from runner.optimize.inductor.changes import Change


@pytest.mark.parametrize(
    ("version", "vectors", "kibibytes"),
    [(104, 10, 192), (202, 10, 192), (220, 20, 192), (239, 20, 192), (240, 10, 192), (250, 20, 192), (260, 20, 256)],
)
def test_cores_and_buffer_by_soc_number(version, vectors, kibibytes):
    derived = rules.soc_rules(version, 10)
    assert (derived["vector_cores"], derived["unified_buffer_bytes"]) == (vectors, kibibytes * 1024)
    assert derived["nddma"] == derived["concat_kernel"] == (version == 260)


@pytest.mark.parametrize(
    ("version", "asked", "expected"),
    [
        (260, None, ("simd_simt_mix", True, 1024)),
        (260, "simt_only", ("simt_only", True, 1024)),
        (260, "simt_template", ("simt_template", False, 4096)),
        (260, "fallback", ("fallback", False, 4096)),
        (255, "simt_only", ("fallback", False, 4096)),
    ],
)
def test_indirect_memory_modes(version, asked, expected):
    derived = rules.soc_rules(version, 32, asked)
    assert (derived["indirect_memory_mode"], derived["store_in_cat"], derived["largest_cat_per_kernel"]) == expected


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.floats(0, 10), st.floats(0, 10), st.booleans(), st.sampled_from([str.upper, str.lower]))
def test_a_tolerance_reads_in_any_case_and_order(rtol, atol, backwards, case):
    parts = [f"rtol={rtol!r}", f" atol = {atol!r} "]
    assert parse_tolerance(case(",".join(parts[::-1] if backwards else parts)), "") == {"rtol": rtol, "atol": atol}


def consequences(**asked):
    changes = {name: Change(name, *value) for name, value in asked.items()}
    return {name: change.new for name, change in rules.with_consequences(changes, Path("run")).items()}


def test_coupled_settings():
    found = consequences(aoti_debug_kernel=(True, "environment"), dump_fx_graph=(False, "preset"))
    assert found.items() >= {"dump_fx_graph": True, "fx_graph_folder": "run/fx_graph"}.items()
    assert found["aoti_cpp_folder"] == "run/aoti_cpp"
    assert consequences(fast_autotune=(True, "user"))["print_ub_bits"]
    assert consequences(check_accuracy=(False, "user")) == {"check_accuracy": False}


def test_an_exported_tolerance_beats_the_profile_and_yields_to_the_user():
    found = consequences(tolerance=("rtol=0.5", "environment"), rtol_fp16=(0.1, "user"), rtol_fp32=(0.2, "preset"))
    assert (found["rtol_fp16"], found["rtol_fp32"], "atol" in found) == (0.1, 0.5, False)


@pytest.mark.parametrize(("text", "meant"), [("0", False), ("False", False), ("", False), ("1", True), (" Yes", True)])
def test_a_switch_is_read_as_it_was_meant(text, meant):
    (change,) = rules.from_environment({"INDUCTOR_ASCEND_CHECK_ACCURACY": text})
    assert (change.key, change.new, bool(rules.spell(change.new))) == ("check_accuracy", meant, meant)


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("FASTAUTOTUNE", "maybe"),
        ("TORCHNPU_PRECOMPILE_THREADS", "many"),
        ("NPU_DEVICE_LIMIT", "14"),
        ("INDUCTOR_INDIRECT_MEMORY_MODE", "simt"),
        ("INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL", "1e-3"),
    ],
)
def test_a_wrong_variable_is_named(variable, text):
    with pytest.raises(InputError, match=variable):
        list(rules.from_environment({variable: text}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("check_acuracy=true", "Did you mean 'inductor.ascend.check_accuracy'"),
        ("nddma=perhaps", "inductor.ascend.nddma"),
        ("fast_autotune_method=Sample", "Did you mean 'SampleStack'"),
        ("precompile_threads=0", "from 1 to 4,096"),
        ("atol=-1", "from 0"),
        ("tolerance='rtol=x'", "rtol=1e-6,atol=1e-5"),
        ("force_fallback_kernel_id=some", "`all` or a list"),
        ("cube_cores=4", "Set both"),
        ("check_accuracy=true dump_fx_graph=false", "needs dump_fx_graph"),
    ],
)
def test_a_wrong_key_is_refused_before_the_run(run_here, settings, message):
    with pytest.raises(InputError, match=message):
        run_here(*(f"inductor.ascend.{each}" for each in settings.split()))


def test_every_key_is_documented():
    page = (Path(__file__).parents[3] / "docs/inductor.md").read_text()
    assert [name for name in PLACES if f"`{name}`" not in page] == []
