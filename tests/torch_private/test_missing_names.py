"""Each private name that compiling and custom ops ask for is taken away in turn, and then given another signature."""

import inspect
import itertools
import pkgutil
import re
import sys
from contextlib import contextmanager

import pytest
import torch

from runner import torch_private
from runner.optimize.compile.cache import KEYING
from runner.optimize.compile.watch import PROOF
from runner.optimize.llama import is_untouched
from runner.torch_private import UNAVAILABLE, autograd, caches, compiler, dispatch, operators, process, tensors
from runner.torch_private.intercept import CALLS, intercept
from runner.undo import UndoLog
from tests.optimize.compile import changing
from tests.optimize.compile.helpers import WORKLOADS, on

# Every part of the product rests on these, and has its own tests for them.
SHARED = {path for module in (autograd, dispatch, process, tensors) for path in module.PATHS.values()}
OPS = """
import torch
from runner.stages.custom_ops import declare

def _plain(x: torch.Tensor) -> torch.Tensor: return x * x
square = declare("{name}", reference=_plain, kernels=dict(any=_plain))
def silu(x): return x * x.sigmoid()
def static_op_silu(x): return x * x.sigmoid()
def _build(device, dtype): return lambda x: torch.nn.functional.silu(square(x)), (torch.randn(8),)
"""


def changed(*, takes_another_argument):
    raise AssertionError("It cannot be called.")


@contextmanager
def resolving(resolve):
    def resolve_ours(path):
        # The teardown check reads the compiler's options too.
        return (pkgutil.resolve_name if sys._getframe(2).f_globals is vars(process) else resolve)(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_private, "resolve_name", resolve_ours)
        try:
            for module in (caches, compiler):
                for name in module.PATHS:
                    vars(module).pop(name, None)
            yield
        finally:
            UNAVAILABLE.clear()


def each_fault(run, known=()):
    """The outcome of `run` without each name that it uses, but for those that `known` uses."""

    def paths_of(runs):
        paths = {}
        with resolving(lambda path: paths.update({path: pkgutil.resolve_name(path)}) or paths[path]):
            assert [each().result["error"] for each in runs] == [None] * len(runs)
            assert UNAVAILABLE == {}
        return paths

    def resolve(asked):
        if path not in (asked, asked.partition(":")[0] + ":"):
            return pkgutil.resolve_name(asked)
        if is_missing:
            raise AttributeError(path)
        return changed

    skipped = SHARED | paths_of(known).keys() | {path for path, *parameters in CALLS.values() if not parameters}
    paths = paths_of([run, run])
    faults = [(path, True) for path in paths.keys() - skipped]
    faults += [(path, False) for path in paths.keys() - skipped if inspect.isroutine(paths[path])]
    assert faults
    for path, is_missing in sorted(faults):
        with resolving(resolve):
            outcome = run()
            yield f"{path}, {'missing' if is_missing else 'changed'}", outcome


def require_right_and_honest(fault, outcome):
    assert outcome.result["status"] == "ok", (fault, outcome.result["error"])
    facts = outcome.case["compile"]
    assert (facts["check"]["passed"], outcome.result["teardown"]["leaks"]) == (True, []), fault
    assert facts["compiled"] is (None if PROOF in UNAVAILABLE else True), (fault, facts["reason"])
    assert KEYING not in UNAVAILABLE or (facts["cache"], facts["cache_hits"]) == ("cold", 0), fault


@pytest.fixture
def compile_anew(run_here, tmp_path, monkeypatch):
    """The workload scales by another number each time, unseen by torch's keys. Stale code fails the check."""
    monkeypatch.setattr(changing.PATCH, "monkeypatch", monkeypatch)
    monkeypatch.setattr("runner.devices.cpu.Cpu.compile_workers_may_fork", True)
    scales = itertools.count(2)

    def run(workload="backward_of_an_op", *overrides, backend="inductor"):
        monkeypatch.setenv(changing.VARIABLE, str(next(scales)))
        target = on(f"{changing.__name__}:{workload}", "backward", backend)
        return run_here(*target, "dtype=fp32", f"compile.cache_dir={tmp_path / 'cache'}", *overrides)

    return run


def test_plain_compiling_survives_and_serves_no_stale_code(compile_anew):
    for fault, outcome in each_fault(compile_anew):
        require_right_and_honest(fault, outcome)
        is_found_by_its_earlier_name = "clear_caches" in fault
        assert UNAVAILABLE or fault.endswith("changed") or is_found_by_its_earlier_name, fault


@pytest.mark.parametrize("strategy", ["aot", "piecewise"])
def test_a_strategy_gives_way_to_whole(compile_anew, strategy):
    def run():
        return compile_anew("variable", f"compile.strategy={strategy}", backend="eager")

    for fault, outcome in each_fault(run, known=[compile_anew]):
        require_right_and_honest(fault, outcome)
        gave_way = f"compile.strategy={strategy}" in UNAVAILABLE
        assert outcome.case["compile"]["strategy"] == ("whole" if gave_way else strategy), fault


def test_regions_and_debugging_go_on(run_here, compile_anew):
    def run():
        settings = ["compile.strategy=regional", "compile.debug=true", "compile.on_mismatch=eager"]
        return run_here(*on("model", "backward", f"{WORKLOADS}:wrong_backward"), *settings)

    for fault, outcome in each_fault(run, known=[compile_anew]):
        facts = outcome.case["compile"]
        assert (outcome.exit_status, facts["strategy"], facts["compiled"]) == (0, "regional", False), fault
        assert UNAVAILABLE, fault


def test_only_a_swap_that_was_asked_for_ends_the_run(run_here, tmp_path):
    def run(*overrides):
        # An op that could not be removed keeps its name for the rest of the process.
        name = f"missing_{next(numbers)}"
        (file := tmp_path / f"{name}.py").write_text(OPS.format(name=name))
        settings = [*on(f"{file}:_build")[1:-1], "pipeline=[workload,custom_ops]", f"custom_ops.modules=[{file}]"]
        return run_here(*settings, *overrides, config_dir=tmp_path)

    numbers = itertools.count()
    (tmp_path / "custom_ops").mkdir()
    (tmp_path / "custom_ops/swap.yaml").write_text("defaults: [default]\nswaps: {'aten::silu': silu}")
    for fault, outcome in each_fault(lambda: run("custom_ops=swap")):
        if reason := UNAVAILABLE.get("swapping aten operators"):
            assert reason in outcome.result["error"]["message"], fault
            assert run().exit_status == 0, fault
        else:
            assert outcome.exit_status == 0, fault


def test_a_profile_passes_over_options_that_cannot_be_read(run_here, monkeypatch):
    # An option that torch takes from a variable is read by other code.
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE_GEMM", "1")
    overrides = ["pipeline=[inductor,workload]", *on("sine")[1:-1], "inductor=max-autotune"]
    for fault, outcome in each_fault(lambda: run_here(*overrides)):
        assert outcome.exit_status == 0, (fault, outcome.result["error"])


def test_a_module_whose_hooks_cannot_be_seen_is_not_fused(monkeypatch):
    assert is_untouched(torch.nn.ReLU())
    monkeypatch.setattr(operators, "HOOK_TABLES", ("_renamed_hooks",))
    with resolving(pkgutil.resolve_name):
        assert not is_untouched(torch.nn.ReLU())
        assert list(UNAVAILABLE) == ["fusing layers"]


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_watch_that_meets_changed_fields_lets_the_call_through_once(monkeypatch, fails_first):
    def around(arguments, proceed):
        return arguments["renamed"] if fails_first else proceed().renamed

    monkeypatch.setitem(CALLS, "escape", ("re:escape", "pattern"))
    monkeypatch.setattr(re, "escape", lambda pattern: calls.append(pattern) or len(calls))
    calls = []
    with resolving(pkgutil.resolve_name), UndoLog() as undo:
        assert intercept("a feature", {"escape": around}, undo)
        assert (re.escape("a"), calls, list(UNAVAILABLE)) == (1, ["a"], ["a feature"])
