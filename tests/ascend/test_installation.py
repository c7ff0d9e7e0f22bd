"""torch_npu where CANN or the chip is missing."""

import pytest

from tests.ascend.stand_in import environment

SMALL = ("pipeline=[inductor,workload,flops]", "inductor=ascend")


@pytest.fixture
def without_cann():
    return environment() | {"LD_LIBRARY_PATH": "", "ASCEND_HOME_PATH": ""}


def test_a_broken_torch_npu_never_becomes_a_cpu_run(run_command, without_cann):
    outcome = run_command(*SMALL, env=without_cann)
    assert outcome.exit_status == 2
    assert all(part in outcome.output for part in ("libhccl.so", "set_env.sh", "device=cpu"))
    assert "Traceback" not in outcome.output


def test_the_cpu_can_still_be_asked_for(run_command, without_cann):
    outcome = run_command(*SMALL, "device=cpu", env=without_cann)
    assert outcome.exit_status == 0, outcome.output
    assert (outcome.result["device"]["kind"], outcome.result["teardown"]["leaks"]) == ("cpu", [])


def test_device_npu_with_no_chip_is_an_error(run_command):
    outcome = run_command(*SMALL, "device=npu", env=environment(devices=0))
    assert (outcome.exit_status, "finds no such device" in outcome.output) == (2, True)


def test_with_no_chip_auto_says_so_and_compiles_for_the_cpu_unpatched(run_command):
    workload = ("workload=callable", "workload.target=tests.optimize.inductor.probe:build", "dtype=fp32")
    outcome = run_command("pipeline=[workload,compile]", *workload, env=environment(devices=0))
    assert (outcome.exit_status, "torch_npu sees no NPU" in outcome.output) == (0, True)
    assert (outcome.result["device"]["kind"], outcome.result["teardown"]["leaks"]) == ("cpu", [])
