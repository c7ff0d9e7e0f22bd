"""`api.measure`: this process writes the run's folder itself."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from rich.console import Console

from runner.errors import InputError, describe
from runner.isolation import ranks_store
from runner.isolation.launchers import launched_rank
from runner.isolation.ledger import Ledger, claim
from runner.isolation.scripts import end_records, enter_records
from runner.measuring.session import Callback, Session, say
from runner.pipeline.plan import Plan
from runner.report.html import write_report
from runner.report.terminal import print_run
from runner.results.result import CaseResult, Result, result_to_json
from runner.results.steps import thinned
from runner.scripts.watcher import EnoughSteps

STEPS_WHILE_A_BLOCK_RUNS = 100
BLOCKS = count()


@contextmanager
def measure_block(
    plan: Plan, folder: Path, overrides: Sequence[str], callback: Callback | None
) -> Iterator[dict[str, Any]]:
    if Session.current:
        raise InputError("This process is being measured already. Leave out one of the two.")
    launched = launched_rank(plan.settings)
    rank, name, records = launched.rank if launched else None, f"block{next(BLOCKS)}", list[Result]()
    if not rank:
        claim(folder)
    ledger, result, ending = Ledger(plan, folder, overrides), dict[str, Any](), None

    def publish(record: Result) -> None:
        records[:] = [record]
        if not rank and not session.watcher.has_stopped:
            enter_records(ledger, 0, [replace(record, cases=list(map(_with_few_steps, record.cases)))])
            ledger.write()

    session = Session(plan, folder, time.perf_counter(), publish, callback)
    try:
        plan.set_environment(session.undo)
        session.undo.set_environment("KINETO_LOG_LEVEL", os.environ.get("KINETO_LOG_LEVEL", "6"))
        session.start(may_have_compiled=True)
        yield result
    except EnoughSteps:
        pass
    except BaseException as error:
        ending = None if isinstance(error, SystemExit) and not error.code else error
        raise
    finally:
        session.finish()
        session.undo.unwind()
        try:
            if rank:
                ranks_store.hand_over(name, records)
            else:
                enter_records(ledger, 0, records + (ranks_store.collect(name, bool(ending)) if rank == 0 else []))
                status: Any = "interrupted" if isinstance(ending, KeyboardInterrupt) else "failed" if ending else "ok"
                end_records(ledger, 0, status, f"The block ended with {describe(ending)}." if ending else None)
                result.update(result_to_json(closed := ledger.close()))
                write_report(folder)
                print_run(closed, folder, Console(stderr=True))
        except Exception as error:
            say(f"The result was not written. {describe(error)}")


def _with_few_steps(case: CaseResult) -> CaseResult:
    """A block writes result.json itself, on the job's own time."""
    steps = thinned(case.steps, STEPS_WHILE_A_BLOCK_RUNS)
    timing = replace(case.seconds, samples=[step.seconds for step in steps]) if case.seconds else None
    return replace(case, steps=steps, seconds=timing)
