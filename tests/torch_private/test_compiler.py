import signal
from functools import partial

import psutil
import torch
from torch._inductor import async_compile, config

from runner.torch_private import caches, operators
from runner.torch_private import compiler as internals
from runner.undo import UndoLog


def test_forked_workers_start_and_leave_with_their_scope():
    pools = async_compile.AsyncCompile
    with config.patch(compile_threads=4), UndoLog() as undo:
        async_compile.shutdown_compile_workers()
        before = psutil.Process().children()
        undo.defer("a handler", partial(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, print)))
        internals.fork_kernel_workers(2, undo)
        assert pools.process_pool().submit(signal.getsignal, signal.SIGTERM).result() == signal.SIG_DFL
        workers = set(psutil.Process().children()) - set(before)
        assert len(workers) >= 2
    assert sum(worker.is_running() for worker in workers) <= len(workers) - 2


def test_the_tables_hold_decompositions_and_lowerings():
    names = {f"{table} {op}" for table, op, _ in caches.code_generation_tables()}
    assert {"decomposition aten.silu.default", "lowering aten.add.Tensor"} <= names


def test_the_dispatcher_names_the_file_that_registered_an_operator():
    with torch.library._scoped_library("mfu_test_internals", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        assert operators.operator_name(torch.ops.mfu_test_internals.same.default) == "mfu_test_internals::same"
    library = torch.library.Library("mfu_test_internals", "DEF")
    try:
        library.define("other(Tensor x) -> Tensor")
        assert __file__ in caches.operator_registration("mfu_test_internals::other")[0]
    finally:
        library._destroy()
