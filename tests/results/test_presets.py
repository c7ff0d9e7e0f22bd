from dataclasses import asdict

import pytest
from torch._inductor.analysis.device_info import _device_mapping

from runner.config.composer import Composer
from runner.errors import InputError
from runner.results.presets import Figure, Preset, spelling

PRESETS = {soc.name: soc for soc in Composer().presets}
COUNT_ONLY = ("pipeline=[workload,flops]", "workload=operators", "workload.ops=[mm]", "workload.shapes=[[1,64,64,64]]")


def figures(node):
    if isinstance(node, dict):
        yield from [node] if "value" in node else (found for value in node.values() for found in figures(value))


def test_every_figure_is_positive_and_has_a_source():
    for soc in PRESETS.values():
        found = list(figures(asdict(soc)))
        assert found
        assert all(figure["value"] > 0 and len(figure["source"]) > 20 for figure in found), soc.name
        assert soc.peak.keys() <= set(soc.dtypes), soc.name


def test_no_name_belongs_to_two_presets():
    names = [name for soc in PRESETS.values() for name in {*map(spelling, (soc.name, *soc.device_names))}]
    assert len(names) == len(set(names))
    assert "910b" not in names  # a first-generation chip


@pytest.mark.parametrize(
    ("name", "teraflops"), [("910B2", 353.9), ("910B3", 294.9), ("910B4", 245.8), ("950PR_957b", 378)]
)
def test_ascend_peaks_equal_the_bf16_figures_of_huaweis_own_model(name, teraflops):
    assert PRESETS[name].peak["bf16"].value / 1e12 == pytest.approx(teraflops, rel=2e-3)


def test_ascend_peaks_follow_from_cores_and_clock():
    for soc in PRESETS.values():
        if soc.kind == "npu" and soc.peak:
            half = soc.cores["cube"].value * soc.clock.value * 2 * 16**3
            assert (soc.peak["fp16"].value, soc.peak["int8"].value) == pytest.approx((half, 2 * half)), soc.name
            assert not soc.nominal_peak or 0.99 < soc.nominal_peak["fp16"].value / half < 1.15


@pytest.mark.parametrize(("name", "theirs"), [("H100_SXM", "NVIDIA H100"), ("A100", "NVIDIA A100")])
def test_nvidia_figures_agree_with_torchs_table(name, theirs):
    import torch

    soc, sheet = PRESETS[name], _device_mapping[theirs]
    with_sparsity = 2 if name == "H100_SXM" else 1
    assert soc.peak["bf16"].value * with_sparsity / 1e12 == pytest.approx(sheet.tops[torch.bfloat16], rel=2e-3)
    assert (soc.bandwidth.value / 1e9, soc.memory.value / 1e9) == pytest.approx((sheet.dram_bw_gbs, sheet.dram_gb))


@pytest.mark.parametrize(
    ("typed", "name"),
    [("910B2", "910B2"), ("Ascend910B2", "910B2"), ("910_9391", "910_9391"), ("950", "950"), ("910b4-1", "910B4-1")],
)
def test_names_work_as_typed(typed, name):
    composer = Composer()
    assert composer.compose([axis.override() for axis in composer.axes([f"soc={typed}"])]).soc.name == name


def test_a_users_spellings_are_understood():
    soc = Preset("mine", "CUDA", dtypes=["BF16"], peak={"torch.bfloat16": Figure(1e12, "a sheet")})
    assert (soc.kind, soc.dtypes, list(soc.peak)) == ("cuda", ["bf16"], ["bf16"])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("kind: gpu", "Unknown soc.kind 'gpu'"),
        ("kind: npu\ndtypes: [bf61]", "Did you mean 'bf16'"),
        ("kind: npu\nmemory: {value: 0, source: a sheet}", "above 0"),
        ("kind: npu\nmemory: {value: .nan, source: a sheet}", "above 0"),
        ("kind: npu\nmemory: {value: 1, source: ''}", "needs a source"),
        ("kind: npu\ndtypes: [fp16]\npeak: {bf16: {value: 1, source: a sheet}}", "Add it to its dtypes"),
    ],
)
def test_a_wrong_preset_is_refused_with_its_file(lines, message, tmp_path):
    (tmp_path / "soc").mkdir()
    (tmp_path / "soc/mine.yaml").write_text(f"name: mine\n{lines}\n")
    with pytest.raises(InputError, match=f"mine.yaml.*{message}"):
        _ = Composer(tmp_path).presets


def test_part_of_a_name_is_no_match(run_here):
    with pytest.raises(InputError, match="Unknown soc '910B'"):
        run_here("soc=910B")


def test_a_dtype_that_the_chip_lacks_is_refused(run_here):
    with pytest.raises(InputError, match="The 310P3 has no bf16"):
        run_here("soc=310p3", "dtype=bf16")


def test_a_dtype_with_no_known_peak_runs_with_no_bound(run_here):
    outcome = run_here(*COUNT_ONLY, "soc=910b1", "dtype=fp32")
    assert (outcome.exit_status, outcome.case["flops"]["model"], outcome.case["bound"]) == (0, 2 * 64**3, None)


def test_one_file_adds_a_chip_which_gives_a_bound_and_no_mfu(run_here, tmp_path):
    (tmp_path / "soc").mkdir()
    (tmp_path / "soc/mine.yaml").write_text(
        "name: Mine\nkind: npu\ndtypes: [fp32]\npeak:\n  fp32: {value: 1e9, source: a sheet}\n"
    )
    outcome = run_here(*COUNT_ONLY, "soc=mine", "dtype=fp32", config_dir=tmp_path)
    assert outcome.case["bound"]["min_seconds"] == pytest.approx(2 * 64**3 / 1e9)
    assert (outcome.case["mfu"], outcome.result["soc"]) == (None, {"name": "Mine", "present": False})
