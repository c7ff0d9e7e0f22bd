"""Take one run through its workers: repeat after repeat, with shards or ranks side by side."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

from runner.devices.lock import WAITING, lock_folder
from runner.errors import InputError, InterruptedRunError, RunError
from runner.isolation.launchers import launched_rank
from runner.isolation.ledger import Ledger
from runner.isolation.pool import Worker, shared_pool
from runner.isolation.server import Survey
from runner.isolation.server_process import STOP
from runner.isolation.turns import Seat
from runner.pipeline import Part
from runner.pipeline.executor import Job
from runner.pipeline.ranks import Rendezvous
from runner.results.result import Result, Status
from runner.scratch import scratch_folder

SECONDS_TO_UNWIND = 10


class Listener(Protocol):
    def record(self, part: Part, record: Result) -> None: ...
    def progress(self, text: str) -> None: ...
    def warning(self, text: str) -> None: ...


class Supervisor:
    def __init__(self, job: Job, overrides: Sequence[str], listener: Listener, seat: Seat | None = None) -> None:
        self.job, self.listener, self.seat = job, listener, seat
        self.ledger = Ledger(job.plan, job.folder, overrides)
        self.workers: dict[Part, Worker] = {}
        self._waiting: set[Part] = set()
        self._has_waited = False
        self._seconds_of_others = 0.0

    def run(self) -> Result:
        """The finished result.json."""
        self.ledger.write()
        repeat = 0
        try:
            self.job.plan.settings.require_dtype_on(self.job.plan.settings.soc)
            lock_folder()
            with scratch_folder() as scratch:
                for repeat in range(self.job.plan.limits.repeats):
                    if self.seat:
                        self.seat.before_repeat(repeat)
                    if STOP.is_set():
                        raise InterruptedRunError
                    if not self._run_together(self._jobs(repeat, scratch)):
                        break
        except RunError as error:
            # A scheduler's signal reaches the server too, and its death is then no fault of the run.
            cause = InterruptedRunError() if STOP.is_set() else error
            self.ledger.end(Part(repeat), cause.run_status, str(cause), bad_input=isinstance(cause, InputError))
        finally:
            while self.workers:
                self.workers.popitem()[1].end()
        return self.ledger.close()

    def _jobs(self, repeat: int, scratch: Path) -> list[Job]:
        plan = self.job.plan
        survey = shared_pool().survey(self.job)
        distributed, launched = plan.settings.distributed, launched_rank(plan.settings)
        if launched and distributed.needs_peers:
            part = Part(repeat, rank=launched.rank, ranks=launched.ranks)
            index = _device_index(launched.device_index(survey.devices), survey, launched.by)
            return [replace(self._job(part, index, is_first=repeat == 0), rendezvous=launched.rendezvous(repeat))]
        if distributed.needs_peers:
            rendezvous = Rendezvous(f"file://{scratch}/{repeat}")
            parts = [Part(repeat, rank=rank, ranks=distributed.ranks) for rank in range(distributed.ranks)]
            jobs = [self._job(part, _device_index(part.rank, survey, "distributed.ranks")) for part in parts]
            return [replace(job, rendezvous=rendezvous) for job in jobs]
        if plan.shards > survey.devices:
            raise InputError(f"The cases cannot be spread over {plan.shards} devices: {_found(survey)}.")
        first = self.job.device_index if plan.shards == 1 else 0
        return [self._job(Part(repeat, shard, plan.shards), first + shard) for shard in range(plan.shards)]

    def _job(self, part: Part, device_index: int, *, is_first: bool = False) -> Job:
        at_top = is_first or not (part.repeat or part.shard or part.rank)
        folder = self.job.folder / ("" if at_top else f"parts/repeat{part.repeat}_shard{part.shard}_rank{part.rank}")
        return replace(self.job, part=part, folder=folder, device_index=device_index)

    def _run_together(self, jobs: list[Job]) -> bool:
        """Whether they all ended well."""
        parts_left = (self.job.plan.limits.repeats - jobs[0].part.repeat) * len(jobs)
        for started, job in enumerate(jobs, 1):
            followed = replace(job, followers=self.job.followers + parts_left - started)
            followed.takes_turns = bool(self.seat and self.seat.has_company and len(jobs) == 1)
            self.workers[job.part] = shared_pool().start(followed, self.job.folder / "runner.log")
        timeout = self.job.plan.limits.timeout
        spent, last = 0.0, self._own_time()
        while self.workers:
            is_waiting = bool(self._waiting & self.workers.keys())
            ended = self._listen()
            now = self._own_time()
            spent, last = spent if is_waiting else spent + now - last, now
            if STOP.is_set():
                self._stop_all("interrupted", "Interrupted.")
            elif timeout and spent > timeout:
                self._stop_all("timeout", f"Stopped after timeout={timeout:g} seconds.")
            elif dead := [part for part in ended if part.ranks > 1 and self._status(part) != "ok"]:
                # A crash is the cause where the others fail for having lost a peer.
                self._stop_all("interrupted", f"Stopped because rank {dead[0].rank} ended.", spare_no_time=True)
        return all(self._status(job.part) == "ok" for job in jobs)

    def _own_time(self) -> float:
        return time.monotonic() - self._seconds_of_others

    def _status(self, part: Part) -> Status:
        return self.ledger.record_of(part).status

    def _listen(self) -> list[Part]:
        """Handle what the workers have sent, and give the parts that ended."""
        ready = wait([worker.events for worker in self.workers.values()], 0.1)
        ended = []
        for part, worker in list(self.workers.items()):
            if worker.events in ready:
                try:
                    self._handle(part, *worker.events.recv())
                    has_ended = self._status(part) != "running"
                except (EOFError, OSError):
                    has_ended = True
            else:
                # A child of the worker may hold the pipe open after the worker has died.
                has_ended = worker.has_died() and not worker.events.poll()
            if has_ended:
                ended.append(part)
                self._close(part)
        return ended

    def _handle(self, part: Part, kind: str, content: Any) -> None:
        if kind == "records":
            self.ledger.update(part, content)
            record = self.ledger.record_of(part)
            if part.ranks > 1 and record.error:
                record.error.message = f"Rank {part.rank}: {record.error.message}"
            self.listener.record(part, record)
            if record.status == "running":
                # On a full disk the run goes on: there may be room at its end, and else its figures are printed.
                with suppress(OSError):
                    self.ledger.write()
        elif kind == "warning":
            self.listener.warning(self.job.plan.secrets.mask(content))
        elif kind == "waiting":
            self._note_wait(part, content)
        elif kind == "timing":
            self.workers[part].note_timing(content)
        elif kind == "turn" and self.seat:
            began = time.monotonic()
            self.workers[part].stand_still_during(partial(self.seat.pass_turn, *content))
            self._seconds_of_others += time.monotonic() - began
        elif not (part.shard or part.rank):
            self.listener.progress(self.job.plan.secrets.mask(content))

    def _note_wait(self, part: Part, is_waiting: bool) -> None:
        (self._waiting.add if is_waiting else self._waiting.discard)(part)
        # Once a run: a suite may wait before each of its cases.
        if not self._has_waited:
            self._has_waited = True
            self.listener.warning(f"{WAITING}. The wait does not count against timeout.")

    def _close(self, part: Part) -> None:
        has_reported = self._status(part) != "running"
        code = self.workers.pop(part).end()
        if not has_reported:
            who = f"Rank {part.rank}" if part.ranks > 1 else "The worker"
            status: Status = "interrupted" if code == -signal.SIGINT or STOP.is_set() else "crashed"
            self.ledger.end(part, status, f"{who} {_cause_of_death(code)}. See {self.job.folder / 'runner.log'}.")

    def _stop_all(self, status: Status, message: str, *, spare_no_time: bool = False) -> None:
        stopping = list(self.workers)
        for worker in self.workers.values():
            worker.interrupt()
        deadline = time.monotonic() + (1 if spare_no_time else SECONDS_TO_UNWIND)
        while self.workers and time.monotonic() < deadline:
            self._listen()
        for part in stopping:
            if part in self.workers:
                self.workers.pop(part).end()
            # A worker that the signal reached before it could handle it has not crashed.
            crashed_by_itself = spare_no_time and self._status(part) == "crashed"
            if self._status(part) != "ok" and not crashed_by_itself:
                self.ledger.end(part, status, message)


def _device_index(local_rank: int, survey: Survey, setting: str) -> int:
    if survey.kind == "cpu":
        return 0
    if local_rank >= survey.devices:
        raise InputError(f"{setting} asks for more ranks than there are devices: {_found(survey)}.")
    return local_rank


def _found(survey: Survey) -> str:
    return f"this machine has {survey.devices} of kind {survey.kind}"


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code} in the middle of the run"
    name = signal.Signals(-code).name
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
