"""In a process that the command has started, or that its script has."""

import atexit
import multiprocessing.util
import os
import pickle
import time
from pathlib import Path

from runner.measuring.session import Session
from runner.pipeline.order import ORDER, VARIABLE, Order
from runner.results.result import Result


def watch_this_process() -> None:
    """Called in each process of a script, once it has imported torch."""
    scratch = Path(os.environ.get(VARIABLE, ""))
    if VARIABLE not in os.environ or not (scratch / ORDER).exists():
        return
    order: Order = pickle.loads((scratch / ORDER).read_bytes())
    finalized: set[int] = set()

    def publish(record: Result) -> None:
        draft = scratch / f"{os.getpid()}.draft"
        draft.write_bytes(pickle.dumps(record))
        draft.replace(draft.with_suffix(".record"))
        if multiprocessing.parent_process() and os.getpid() not in finalized:
            # A forked process of multiprocessing leaves without calling `atexit`.
            finalized.add(os.getpid())
            multiprocessing.util.Finalize(None, session.finish, exitpriority=0)

    began = time.perf_counter() - (time.time() - order.began)
    session = Session(order.plan, order.folder, began, publish, None)
    session.start()
    atexit.register(session.finish)
