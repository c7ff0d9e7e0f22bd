"""Without one of the private names that measuring uses, one feature goes and is named. The other figures stand."""

import pytest
import torch

from runner.devices.cpu import Cpu
from runner.devices.precision import precision_restored, set_matmul_precision, uses_tf32
from runner.pipeline.watch import Watch
from runner.tensors import bytes_of
from runner.timing.ceiling import measure_ceiling
from runner.timing.memory import peak_memory
from runner.torch_private import UNAVAILABLE, MissingNameError, find, process, profiler, tensors
from runner.undo import UndoLog
from tests.sample_code import QUICK
from tests.stages.workload import steps

OWNERS = {name: module for module in (process, profiler, tensors) for name in module.PATHS}
PROFILE, MEMORY = "the profile", "peak memory on a CPU"
LOST_BY_A_WHOLE_STEP = {
    "fp32_precision": {"the fp32_precision switches"},
    "set_fp32_precision": {"the fp32_precision switches"},
    "operator_names": {"the teardown check of registered operators"},
    "dispatch_modes": {"the teardown check of dispatch modes"},
    "function_modes": {"the teardown check of function modes"},
    "forward_hooks": {"the teardown check of global module hooks"},
    "forward_pre_hooks": {"the teardown check of global module hooks"},
    "dynamo_counters": {"the check for compiling during timing"},
    "event_tree": {MEMORY},
    "schemas_of": {PROFILE},
    "ALLOCATION": {MEMORY},
    "version": {"noticing a write that leaves an input's values as they were"},
    "run_backward": {"noticing a backward pass whose function was imported by name"},
    "compiled_call": {"compiling the models that a whole training step calls"},
}


@pytest.fixture
def remove(monkeypatch):
    """From our table, since torch itself needs most of them."""

    def remove_name(name):
        module = OWNERS[name]
        find(module.PATHS[name])
        monkeypatch.setitem(module.PATHS, name, f"{module.PATHS[name]}_gone")
        monkeypatch.delitem(vars(module), name, raising=False)
        profiler.has_own_kernel.cache_clear()

    UNAVAILABLE.clear()
    yield remove_name
    UNAVAILABLE.clear()


@pytest.fixture
def run_step(run_here):
    def run(name, *overrides):
        target = f"workload.target={steps.__name__}:{name}"
        return run_here("workload=callable", target, "pipeline=[workload,flops,benchmark]", *QUICK, *overrides)

    return run


@pytest.mark.parametrize("name", [name for name in OWNERS if name != "update_loss_scale"])
def test_a_run_goes_on(run_step, remove, name):
    settings = ["workload.arguments.update=by_hand", "benchmark.profile=true", "benchmark.metrics=[peak_memory]"]
    remove(name)
    outcome = run_step("whole_step", "dtype=fp32", *settings)
    case, lost = outcome.case, LOST_BY_A_WHOLE_STEP.get(name, set())
    assert (outcome.result["error"], outcome.result["teardown"]["leaks"], set(UNAVAILABLE)) == (None, [], lost)
    assert (case["work"]["step"], case["flops"]["by_dtype"]) == ("train", {"fp32": steps.TRAINING_FLOPS})
    # The weights and their gradients, and under 4 KiB of activations and updates.
    assert case["peak_memory"] is None if MEMORY in lost else 0 < case["peak_memory"] - 8 * steps.PARAMETERS < 4096
    assert (case["profile"] is None) == (PROFILE in lost)


@pytest.mark.parametrize(
    ("name", "target", "settings", "feature"),
    [
        ("update_loss_scale", "with_grad_scaler", [], "the trial call of a function"),
        ("foreach_mul_", "steep", ["dtype=fp16", "workload.step=train"], "training in fp16"),
    ],
)
def test_a_step_that_would_be_wrong_fails(run_step, remove, name, target, settings, feature):
    remove(name)
    case = run_step(target, *settings).case
    assert case["seconds"] is None and "_gone" in case["reason"] and list(UNAVAILABLE) == [feature]


@pytest.mark.parametrize("name", ["sparse_indices", "sparse_values"])
def test_a_sparse_tensor_gets_no_size(remove, name):
    remove(name)
    with pytest.raises(MissingNameError):
        bytes_of([torch.eye(2).to_sparse()])
    assert list(UNAVAILABLE) == ["sparse tensors"]


def test_fp8_has_no_ceiling(remove):
    remove("scaled_mm")
    assert measure_ceiling(Cpu(), "fp8") is None and list(UNAVAILABLE) == ["the fp8 ceiling"]


def test_the_old_precision_switches_still_work(remove):
    remove("fp32_precision")
    remove("set_fp32_precision")
    with precision_restored():
        set_matmul_precision("high")
        assert uses_tf32("cuda") and uses_tf32("cpu")
    assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32


def test_the_rest_of_the_teardown_check_still_sees_a_leak(remove):
    remove("operator_names")
    watch = Watch()
    with UndoLog() as undo:
        undo.set_attribute(torch.nn.functional, "relu", torch.tanh)
        assert watch.leaks() == ["attribute of torch.nn.functional: relu"]


def test_a_field_that_the_profilers_records_lack_costs_the_peak_memory(remove, monkeypatch):
    monkeypatch.delattr(torch._C._profiler._ProfilerEvent, "children")
    assert peak_memory(Cpu(), torch.ones(2).neg) is None
    assert UNAVAILABLE == {MEMORY: "this torch has no _ProfilerEvent.children"}
