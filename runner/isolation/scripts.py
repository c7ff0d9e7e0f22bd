"""Take a user's script through a run. Each of its processes that takes steps leaves its record in a scratch folder."""

import os
import pickle
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil

import runner.scripts
from runner.isolation import ranks_store
from runner.isolation.launchers import launched_rank
from runner.isolation.ledger import Ledger
from runner.isolation.lifeline import guard_from_outside
from runner.isolation.log import LogPipe
from runner.isolation.relay import relaying
from runner.isolation.server_process import STOP
from runner.isolation.supervisor import SECONDS_TO_UNWIND
from runner.isolation.turns import Seat
from runner.pipeline import Part
from runner.pipeline.executor import Job
from runner.pipeline.order import ORDER, VARIABLE, Order
from runner.pipeline.plan import Plan
from runner.pipeline.record import new_record
from runner.results.records import JobTime
from runner.results.result import Error, Result, Status
from runner.scratch import scratch_folder

Ending = tuple[Status, str | None]

STARTUP = Path(runner.scripts.__file__).with_name("startup")
SECONDS_BETWEEN_LOOKS = 0.5
NO_STEPS = (
    "The job called no model and took no step that we could see. We cannot see a Python process that starts with "
    "-E, -I or -S, or that does not inherit PYTHONPATH."
)


def job_of(record: Result) -> JobTime:
    return (record.cases[0].job if record.cases else None) or JobTime()


def enter_records(ledger: Ledger, repeat: int, records: Sequence[Result]) -> None:
    """Of several processes with one rank, as after a restart, the one that took the most steps."""
    records = sorted(records, key=lambda each: (any(case.seconds for case in each.cases), job_of(each).steps))
    ranks = job_of(records[-1]).ranks if records else 1
    by_rank = {job_of(each).rank: each for each in records if job_of(each).ranks == ranks}
    ledger.records = {part: record for part, record in ledger.records.items() if part.repeat != repeat}
    for rank, record in (by_rank or {0: new_record(ledger.plan)}).items():
        if len(by_rank) < ranks and record.cases and (count := record.cases[0].flops):
            note = f"The figures are of {len(by_rank)} of the job's {ranks} ranks. The others' did not arrive here."
            case = replace(record.cases[0], flops=replace(count, notes=[*count.notes, note]))
            record = replace(record, cases=[case])
        ledger.records[Part(repeat, rank=rank, ranks=len(by_rank))] = record


def end_records(ledger: Ledger, repeat: int, status: Status, message: str | None) -> None:
    """With how the job ended. One that ended well, but was not measured, has failed."""
    for record in (record for part, record in ledger.records.items() if part.repeat == repeat):
        if message or not (record.error or record.cases):
            record.error = Error(message or NO_STEPS, "workload")
        record.status = "failed" if status == "ok" and record.error else status
        for stage in (stage for stage in record.stages if stage.name == "workload"):
            stage.status, stage.seconds = record.status, job_of(record).seconds


class ScriptSupervisor:
    def __init__(
        self, job: Job, overrides: Sequence[str], seat: Seat | None = None, *, is_attached: bool = False
    ) -> None:
        """A script that is attached has our terminal and our signals. Any other writes to runner.log."""
        self.job, self.seat, self.is_attached = job, seat, is_attached
        self.ledger = Ledger(job.plan, job.folder, overrides)
        self.exit_status = 1
        self._seen: dict[Path, tuple[int, Result]] = {}

    def run(self) -> Result:
        self.ledger.write()
        for repeat in range(self.job.plan.limits.repeats):
            if self.seat:
                self.seat.before_repeat(repeat)
                if STOP.is_set():
                    self.ledger.end(Part(repeat), "interrupted", "Interrupted.")
                    break
            with scratch_folder() as scratch:
                self._seen = {}
                status, message = self._run_once(repeat, scratch)
                self._look(scratch)
            records = [record for _, record in self._seen.values()]
            if self.is_attached and (launched := launched_rank(self.job.plan.settings)):
                if rank := launched.rank:
                    end_records(self._entered(repeat, records), repeat, status, message and f"Rank {rank}: {message}")
                    ranks_store.hand_over(str(repeat), records)
                else:
                    records += ranks_store.collect(str(repeat), status != "ok")
            end_records(self._entered(repeat, records), repeat, status, message)
            if status != "ok":
                break
        return self.ledger.close()

    def _entered(self, repeat: int, records: Sequence[Result]) -> Ledger:
        enter_records(self.ledger, repeat, records)
        return self.ledger

    def _run_once(self, repeat: int, scratch: Path) -> Ending:
        with ExitStack() as stack:
            try:
                script, signals = self._start(repeat, scratch, stack)
            except OSError as error:
                way_out = "Check the script's #! line, and that it has no Windows line ends."
                return "failed", f"The command cannot be started: {error.strerror}. {way_out}"
            if cut_short := self._follow(script, repeat, scratch):
                _stop(script)
                return cut_short
        self.exit_status = script.returncode
        return _ending_of(script.returncode, was_signalled=bool(signals))

    def _follow(self, script: subprocess.Popen[bytes], repeat: int, scratch: Path) -> Ending | None:
        """Keep result.json up to date until the script ends, or give the reason to stop it."""
        timeout, began = self.job.plan.limits.timeout, time.monotonic()
        while not _has_ended(script, SECONDS_BETWEEN_LOOKS):
            # Nothing that goes wrong here may end the job. What lasts shows when the result is closed.
            with suppress(Exception):
                if self._look(scratch):
                    self._entered(repeat, [record for _, record in self._seen.values()]).write()
            if STOP.is_set():
                return "interrupted", "Interrupted."
            if timeout and time.monotonic() - began > timeout:
                return "timeout", f"Stopped after timeout={timeout:g} seconds."
        return None

    def _start(self, repeat: int, scratch: Path, stack: ExitStack) -> tuple[subprocess.Popen[bytes], list[int]]:
        job = self.job
        assert job.plan.script
        folder = job.folder / f"parts/repeat{repeat}" if repeat else job.folder
        (scratch / ORDER).write_bytes(pickle.dumps(Order(job.plan, folder, time.time())))
        paths = os.pathsep.join(filter(None, [str(STARTUP), job.exported.get("PYTHONPATH")]))
        # From torch 2.13 the profiler prints a line at each start and stop.
        environment = job.environment({"KINETO_LOG_LEVEL": "6"}) | {"PYTHONPATH": paths, VARIABLE: str(scratch)}
        if self.is_attached:
            script = subprocess.Popen(job.plan.script.argv(), env=environment, close_fds=False)
            return script, stack.enter_context(relaying(script))
        log = LogPipe(job.folder / "runner.log", job.plan.secrets)
        stack.callback(log.drain)
        with os.fdopen(log.write_end, "wb") as output:
            script = subprocess.Popen(
                job.plan.script.argv(),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        stack.enter_context(guard_from_outside(script.pid))
        return script, []

    def _look(self, scratch: Path) -> bool:
        """Whether any record is new."""
        changed = {file: file.stat().st_mtime_ns for file in scratch.glob("*.record")}
        changed = {file: stamp for file, stamp in changed.items() if stamp != self._seen.get(file, [None])[0]}
        self._seen |= {file: (stamp, pickle.loads(file.read_bytes())) for file, stamp in changed.items()}
        return bool(changed)


def _ending_of(code: int, *, was_signalled: bool) -> Ending:
    if not code:
        return "ok", None
    if code > 0:
        return "interrupted" if was_signalled else "failed", f"The script exited with status {code}."
    was_asked = -code in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    return "interrupted" if was_asked else "crashed", f"The script was ended by {signal.strsignal(-code)} ({-code})."


def _has_ended(script: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        script.wait(seconds)
    return script.returncode is not None


def _stop(script: subprocess.Popen[bytes]) -> None:
    """As Ctrl-C would, and then for certain."""
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(signal.SIGINT)
        _has_ended(script, SECONDS_TO_UNWIND)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    script.kill()
    script.wait()


def assist_script(plan: Plan) -> int:
    """A later rank under torchrun. Rank 0 gets its record, and keeps the run's folder."""
    with scratch_folder() as folder:
        supervisor = ScriptSupervisor(Job(plan, folder), [], is_attached=True)
        supervisor.run()
    return supervisor.exit_status
