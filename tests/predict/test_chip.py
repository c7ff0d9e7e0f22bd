"""The model of a chip: the rules that any chip obeys, and the shipped fits against published figures."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import InputError
from runner.predict.chip import Chip, chip_model, hardware_of
from runner.predict.fitting import refit
from runner.predict.kernels import Attention, Collective, Convolution, GroupedMatmul, Matmul, MemoryBound
from runner.predict.samples import HostSample, Sample, Samples
from runner.results.presets import Figure, Fit, Link, Preset
from tests.benchmarks.measurements import every_preset, preset

LARGE = Matmul(8192, 8192, 8192, "fp16")
WITH_A_PEAK = [each for each in every_preset() if each.peak]
sizes = st.integers(0, 16).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))
quickly = settings(max_examples=150, deadline=None, derandomize=True)


def plain_chip(coefficients=(), **links):
    figure = {"peak": {"bf16": Figure(1e14, "test")}, "bandwidth": Figure(1e12, "test")}
    soc = Preset("plain", "cuda", cores={"multiprocessors": Figure(100, "test")}, links=links, **figure)
    fit = Fit("plain", "cuda", "nothing", 1e14, 1e12, coefficients=dict(coefficients))
    return Chip(soc, hardware_of(soc, fit), fit, "")


@pytest.mark.parametrize("soc", WITH_A_PEAK, ids=lambda soc: soc.name)
def test_every_preset_has_a_model_that_stays_under_its_peak(soc):
    chip = chip_model(soc)
    assert 0.55 < LARGE.flops / chip.seconds(LARGE) / soc.peak["fp16"].value < 1
    assert chip.seconds(Matmul(64, 1024, 1, "fp32")) > 0
    is_measured = soc.name in ("910B1", "910B2", "910B4-1", "A100", "H100_SXM", "H200")
    assert (chip.borrowed_from is None) == is_measured == ("borrows" not in chip.basis)


@pytest.mark.parametrize(
    ("name", "relative"),
    [("h100_pcie", "H100_SXM"), ("h100_nvl", "H100_SXM"), ("a100_40gb", "A100"), ("910b3", "910B2")],
)
def test_a_chip_borrows_from_its_nearest_relative_with_a_wider_range(name, relative):
    chip = chip_model(preset(name))
    (low, high), (own_low, own_high) = chip.interval(1), chip_model(preset(relative)).interval(1)
    assert chip.borrowed_from == relative
    assert low < own_low < 1 < own_high < high


def test_an_unknown_bandwidth_is_named_and_widens_the_range():
    chip = chip_model(preset("910b2c"))
    assert "bandwidth is unknown" in chip.basis
    assert chip.interval(1)[1] > chip_model(preset("910b3")).interval(1)[1]


def test_what_cannot_be_predicted_names_the_way_out():
    with pytest.raises(InputError, match=r"no peak.*exact part"):
        chip_model(preset("950"))
    with pytest.raises(InputError, match="calibrate"):
        chip_model(Preset("mine", "cpu", peak={"fp32": Figure(1e11, "test")}))
    with pytest.raises(InputError, match="no peak for fp8"):
        chip_model(preset("a100")).seconds(replace(LARGE, dtype="fp8"))
    with pytest.raises(InputError, match="no link that joins 2 chips"):
        plain_chip().collective_seconds(Collective("all_reduce", 1, 2))
    with pytest.raises(InputError, match="'math' must be above 0"):
        plain_chip({"math": math.nan})


@quickly
@given(st.sampled_from(["h200", "h100_sxm", "a100", "910b2"]), sizes, sizes, sizes, st.sampled_from(["nt", "nn", "tn"]))
def test_no_matrix_work_beats_the_peak(name, m, n, k, layout):
    chip = chip_model(preset(name))
    attention = Attention(
        1 + m % 7, 8, 2, n, max(n, k), 32 * (1 + m % 8), causal=layout == "nt", backward=layout == "tn"
    )
    image = Convolution(1 + k % 64, 1 + m % 512, 1 + n % 512, (28, 28), (28, 28), (3, 3))
    for kernel in (Matmul(m, n, k, layout=layout), GroupedMatmul(8, m, n, k, layout=layout), attention, image):
        assert kernel.flops / preset(name).peak["bf16"].value < chip.seconds(kernel) < math.inf


@quickly
@given(st.integers(1, 40), st.integers(0, 40), st.none() | st.integers(1, 90))
def test_the_pairs_of_causal_attention_are_those_of_its_mask(queries, earlier, window):
    keys = queries + earlier
    seen = sum(0 <= earlier + query - key < (window or keys) for query in range(queries) for key in range(keys))
    assert Attention(1, 1, 1, queries, keys, 64, causal=True, window=window).pairs == seen


def test_one_more_tile_than_cores_costs_more_than_its_share():
    chip = plain_chip({"last wave": 1, "split cost": 1})
    full, spilling = (chip.seconds(Matmul(128 * tiles, 256, 16384)) for tiles in (100, 101))
    assert spilling > 1.1 * full


def test_the_h200_has_its_published_rates():
    """NVIDIA's aiconfigurator timed this product at 780 TFLOP/s, and ones that ran far longer at 582 to 669."""
    chip, product = chip_model(preset("h200")), Matmul(4096, 4096, 4096)
    assert product.flops / chip.seconds(product) == pytest.approx(780e12, rel=0.1)
    assert 582e12 < product.flops / chip.sustained({product: 1}).seconds(product) < 720e12
    assert chip.sustained({product: 1}, idle_seconds=1).seconds(product) == pytest.approx(
        chip.seconds(product), rel=0.01
    )
    assert chip.seconds(Matmul(4096, 50257, 768)) > 2 * chip.seconds(Matmul(4096, 50304, 768))


def test_collectives_take_what_their_wires_need():
    def wire(bandwidth, chips=None, topology="switch"):
        return Link("wire", Figure(bandwidth, "test"), chips and Figure(chips, "test"), topology=topology)

    ideal = {"local transfer": 1, "network transfer": 1, "collective ramp": 1}
    switched = plain_chip(ideal, host=wire(100e9, 8), network=wire(10e9))
    mesh = plain_chip(ideal, host=wire(70e9, 8, "mesh"), network=wire(10e9))
    for chip, kind, ranks, stride, seconds in [
        (switched, "all_gather", 8, 1, 7 / 8),
        (switched, "all_reduce", 2, 1, 1),
        (switched, "reduce_scatter", 4, 8, 3 / 4 * 10),
        (switched, "all_gather", 64, 1, 7 / 8 * 10 / 8),
        (switched, "all_to_all", 16, 1, 1 / 2 * 10),
        (switched, "send", 2, 8, 10),
        (mesh, "all_gather", 2, 1, 1 / 2 * 10),
        (mesh, "all_gather", 16, 1, 7 / 8 / 0.7 + 1 / 2 * 10 / 8),
        (mesh, "all_reduce", 1, 1, 0),
    ]:
        assert chip.collective_seconds(Collective(kind, 100e9, ranks, stride)) == pytest.approx(seconds, rel=1e-3)


def test_a_fit_finds_a_known_chip_in_spite_of_outliers_and_keeps_what_it_did_not_see():
    def seconds(kernel):
        """Half the peak and a third of the bandwidth, or a sixth for softmax."""
        if isinstance(kernel, Matmul):
            return kernel.flops / 5e13
        return kernel.bytes * (6 if kernel.kind == "softmax" else 3) / 1e12

    def kernels(scales):
        moving = [MemoryBound(kind, 2e8 * scale) for kind in ("copy", "softmax") for scale in scales]
        return [*moving, *(Matmul(6400 * scale, 4096, 4096) for scale in scales)]

    calls = [Sample(Counter([kernel]), seconds(kernel)) for kernel in kernels(range(1, 20, 2))]
    calls[3].seconds *= 5
    host = [
        HostSample(Counter({("add", True): count, ("view", False): 100}), count * 2e-5 + 5e-4) for count in (50, 900)
    ]
    chip = refit(plain_chip({"memory sort": 7}), Samples(calls, host=host))
    for kernel in kernels((4, 10)):
        assert chip.seconds(kernel) == pytest.approx(seconds(kernel), rel=0.03)
    assert chip.host_seconds("mul") == pytest.approx(2e-5, rel=0.03)
    assert chip.host_seconds("mul", "graph") == 0
    assert chip.fit.coefficients["memory sort"] == 7


@pytest.mark.parametrize("soc", ["h200", "h100_sxm"])
def test_the_decoders_4_bit_weights_save_time_only_for_few_rows(soc):
    """As measured: at a batch of 16, a step with them is slower than in bf16."""
    chip = chip_model(preset(soc)).running("decoder", in_training=False)

    def against_bf16(rows):
        return chip.seconds(Matmul(rows, 14336, 4096, weight_dtype="int4")) / chip.seconds(Matmul(rows, 14336, 4096))

    assert against_bf16(1) < 0.6 and against_bf16(16) > 1
