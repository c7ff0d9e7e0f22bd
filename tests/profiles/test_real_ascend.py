"""Profiles that came off real chips, held to Huawei's own analysis of them."""

import csv

import pytest

from runner.profiles.breakdown import break_down
from runner.profiles.npu import read_output
from runner.profiles.sources import Recorded
from tests.profiles.outside import outside

ALEXNET = "ascend/alexnet_ddp_level1"


def rows_of(name):
    with outside(f"{ALEXNET}/{name}").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def recorded():
    return read_output(Recorded(), outside(ALEXNET), name_operators=True)


def test_the_split_is_that_of_step_trace_time(recorded):
    (theirs,) = rows_of("step_trace_time.csv")
    span = max(kernel.start + kernel.seconds for kernel in recorded.kernels) - recorded.kernels[0].start
    ours = {kind: seconds * 1e6 for kind, seconds in break_down(recorded.kernels, span, {}).split.items()}
    assert ours.pop("communication") == pytest.approx(float(theirs["Communication(Not Overlapped)"]), abs=0.1)
    assert ours.pop("idle") == pytest.approx(float(theirs["Free"]), abs=0.1)
    assert sum(ours.values()) == pytest.approx(float(theirs["Computing"]), abs=0.1)


def test_conversions_and_fills_are_no_matmuls(recorded):
    theirs = {row["OP Type"]: float(row["Total Time(us)"]) / 1e6 for row in rows_of("op_statistic.csv")}
    ours = break_down(recorded.kernels, 0, {}).split
    assert ours["format_conversion"] == pytest.approx(theirs["TransData"], rel=1e-4)
    in_matmuls = sum(seconds for name, seconds in theirs.items() if name.startswith(("MatMul", "Conv2D")))
    assert ours["matmul"] == pytest.approx(in_matmuls, rel=1e-4)


def test_the_clock_is_the_profiles(recorded):
    assert recorded.clock_hz == 1800e6
