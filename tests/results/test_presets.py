import csv
import json
import math
from dataclasses import asdict

import pytest
import yaml
from torch._inductor.analysis.device_info import _device_mapping

from runner.config.composer import Composer
from runner.errors import InputError
from runner.results.presets import Figure, Preset, spelling
from tests.conftest import ROOT

ASCEND_DATA = ROOT / "../shared/data/ascend"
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
    ("name", "teraflops"), [("910B2", 353.9), ("910B3", 294.9), ("910_9362", 245.8), ("950PR_957b", 378)]
)
def test_ascend_peaks_equal_the_bf16_figures_of_huaweis_own_model(name, teraflops):
    assert PRESETS[name].peak["bf16"].value / 1e12 == pytest.approx(teraflops, rel=2e-3)


def test_ascend_peaks_follow_from_cores_and_clock():
    for soc in PRESETS.values():
        if soc.kind == "npu" and soc.peak:
            half = soc.cores["cube"].value * soc.clock.value * 2 * 16**3
            assert (soc.peak["fp16"].value, soc.peak["int8"].value) == pytest.approx((half, 2 * half)), soc.name
            assert not soc.nominal_peak or 0.99 < soc.nominal_peak["fp16"].value / half < 1.15
            # A cube's K is 32 bytes, and full fp32 takes two cycles.
            for dtype, share in (("tf32", 1 / 2), ("fp32", 1 / 4)):
                assert dtype not in soc.peak or soc.peak[dtype].value == pytest.approx(share * half), soc.name


def test_no_product_that_was_measured_on_a_910b_beats_its_peak():
    """The rates that gameofdimension/limulidae reached."""
    peaks = PRESETS["910B2"].peak
    assert 0.9 < 87e12 / peaks["fp32"].value < 1
    assert 0.9 < 328e12 / peaks["bf16"].value < 1


@pytest.mark.skipif(not ASCEND_DATA.is_dir(), reason="needs ../shared/data")
def test_the_910b4_has_huaweis_clock_and_real_kernels_stay_well_under_its_limits():
    for name in ("910B1", "910B4", "910B4-1"):
        theirs = yaml.safe_load((ASCEND_DATA / f"chips/{name}.yaml").read_text())
        assert PRESETS[name].clock.value == theirs["clock_freq"] * 1e6
    rates = {"matmulv3": [], "add": []}
    for row in csv.DictReader((ASCEND_DATA / "kernel_times.csv").read_text().splitlines()):
        if (kind := row["file"].removesuffix("_zhanlu_profiling_910B4_1.csv")) in rates:
            inputs, (output, *_) = json.loads(row["inputs_shape"]), json.loads(row["outputs_shape"])
            work = math.prod(output) * inputs[0][-1] if kind == "matmulv3" else sum(map(math.prod, [*inputs, output]))
            # A smaller sum may come from the cache.
            if kind == "matmulv3" or 2 * work >= PRESETS["910B4-1"].l2_cache.value:
                rates[kind].append(2 * work / float(row["median_us"]) * 1e6)
    assert 0.8 < max(rates["matmulv3"]) / PRESETS["910B4-1"].peak["bf16"].value < 0.95
    assert 0.7 < max(rates["add"]) / PRESETS["910B4-1"].bandwidth.value < 1


def test_links_are_for_one_direction_and_widen_outwards():
    # As advertised, for both directions together.
    for name, both_ways in (("910B2", 392e9), ("A100", 600e9), ("H100_SXM", 900e9), ("H200", 900e9)):
        links = PRESETS[name].links
        assert (links["host"].bandwidth.value, links["host"].chips.value) == (both_ways / 2, 8)
        assert links["network"].bandwidth.value * 8 == (400e9 if name[0] == "H" else 200e9)
    assert (PRESETS["910B2"].links["host"].topology, PRESETS["H200"].links["host"].topology) == ("mesh", "switch")
    for soc in PRESETS.values():
        joined = [link.chips.value for link in soc.links.values() if link.chips]
        speeds = [link.bandwidth.value for link in soc.links.values()]
        assert (joined, speeds) == (sorted(joined), sorted(speeds, reverse=True)), soc.name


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
        ("kind: npu\nlinks: {hosts: {name: a, bandwidth: {value: 1, source: b}}}", "Did you mean 'host'"),
        ("kind: npu\nlinks: {host: {name: a, bandwidth: {value: 1, source: b}}}", "needs chips"),
        ("kind: npu\nlinks: {network: {name: a}}", "bandwidth needs a value"),
        ("kind: npu\nlinks: {network: {name: a, topology: ring, bandwidth: {value: 1, source: b}}}", "topology"),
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
    outcome = run_here(*COUNT_ONLY, "soc=950pr_957b", "dtype=fp32")
    assert (outcome.exit_status, outcome.case["flops"]["model"], outcome.case["bound"]) == (0, 2 * 64**3, None)


def test_one_file_adds_a_chip_which_gives_a_bound_and_no_mfu(run_here, tmp_path):
    (tmp_path / "soc").mkdir()
    (tmp_path / "soc/mine.yaml").write_text(
        "name: Mine\nkind: npu\ndtypes: [fp32]\npeak:\n  fp32: {value: 1e9, source: a sheet}\n"
    )
    outcome = run_here(*COUNT_ONLY, "soc=mine", "dtype=fp32", config_dir=tmp_path)
    assert outcome.case["bound"]["min_seconds"] == pytest.approx(2 * 64**3 / 1e9)
    assert (outcome.case["mfu"], outcome.result["soc"]) == (None, {"name": "Mine", "present": False})
