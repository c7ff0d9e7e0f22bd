"""These fail when torch moves or changes a private name that the stage relies on."""

import inspect
import signal
from functools import partial

import psutil
import pytest
import torch

from runner.optimize.compile.watch import Watcher
from runner.pipeline import UndoLog
from runner.torch_private import compiler as internals


@pytest.mark.parametrize("name", internals.WATCHED)
def test_a_watched_call_has_the_parameters_that_are_read(name):
    owner, attribute, parameters = internals.WATCHED[name]
    declared = inspect.getattr_static(owner, attribute)
    assert set(parameters) <= set(inspect.signature(getattr(declared, "__func__", declared)).parameters)
    assert callable(getattr(Watcher, name))


def test_forked_workers_start_and_leave_with_their_scope():
    pools = internals.async_compile.AsyncCompile
    with internals.inductor_config.patch(compile_threads=4), UndoLog() as undo:
        internals.async_compile.shutdown_compile_workers()
        before = psutil.Process().children()
        undo.defer("a handler", partial(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, print)))
        internals.fork_kernel_workers(2, undo)
        assert pools.process_pool().submit(signal.getsignal, signal.SIGTERM).result() == signal.SIG_DFL
        workers = set(psutil.Process().children()) - set(before)
        assert len(workers) >= 2
    assert sum(worker.is_running() for worker in workers) <= len(workers) - 2


def test_the_tables_hold_decompositions_and_lowerings():
    names = {name for name, _ in internals.code_generation_tables()}
    assert {"decomposition aten.silu.default", "lowering aten.add.Tensor"} <= names


def test_the_dispatcher_names_the_file_that_registered_an_operator():
    with torch.library._scoped_library("mfu_test_internals", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        assert internals.operator_name(torch.ops.mfu_test_internals.same.default) == "mfu_test_internals::same"
    library = torch.library.Library("mfu_test_internals", "DEF")
    try:
        library.define("other(Tensor x) -> Tensor")
        assert __file__ in internals.operator_registration("mfu_test_internals::other")[0]
    finally:
        library._destroy()
