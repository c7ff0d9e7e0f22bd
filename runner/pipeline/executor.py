"""Run the stages in order, undo every change, and check that nothing is left."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from runner.devices.detect import find_kind
from runner.errors import InputError, InterruptedRunError, RunError, describe
from runner.garbage import collections_paused, frozen_afterwards
from runner.pipeline.plan import Plan
from runner.pipeline.ranks import Rendezvous, gather, join
from runner.pipeline.record import new_record, record_case, record_chip
from runner.pipeline.run import Part, Run
from runner.pipeline.watch import Watch
from runner.results import provenance
from runner.results.result import Error, Result, Status, Teardown, device_from_json
from runner.results.store import as_json
from runner.torch_private import UNAVAILABLE, process
from runner.undo import UndoLog

SET_UP = "set-up"
SECONDS_BETWEEN_RECORDS = 5

log = logging.getLogger(__name__)


@dataclass
class Job:
    """One part of a run: what a worker is given."""

    plan: Plan
    folder: Path
    part: Part = field(default_factory=Part)
    device_index: int = 0
    sweep_folder: Path | None = None
    exported: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    rendezvous: Rendezvous | None = None
    followers: int = 0
    """At least how many workers the command will start after this one."""
    takes_turns: bool = False

    def environment(self, defaults: dict[str, str]) -> dict[str, str]:
        """For its process. The user's variables win over `defaults`, and the stages' over both."""
        wanted = {**defaults, **self.exported, **self.plan.environment()}
        return {name: value for name, value in wanted.items() if value is not None}


def warm_up(plan: Plan, watch: Watch, *, stages_too: bool = True) -> None:
    """The imports and set-up that no model affects. Touches no device."""
    with collections_paused(), watch.importing("torch and the stages' modules"):
        find_kind(plan.settings.device)
        if any(stage.may_compile for stage in plan.stages.values()):
            process.patch_modules_as_compiling_would()
        for stage in plan.stages.values() if stages_too else ():
            stage.warm_up()


class Executor:
    def __init__(
        self,
        job: Job,
        publish: Callable[[list[Result]], None] = lambda records: None,
        progress: Callable[[str], None] = log.debug,
        pass_turn: Callable[[str, float], str | None] | None = None,
    ) -> None:
        """`publish` gets this part's record and, at the end of a run under torchrun, those of the other ranks."""
        self.job, self._publish, self._progress, self._pass_turn = job, publish, progress, pass_turn
        self.record = new_record(job.plan)
        self.run: Run | None = None
        self._other_ranks: list[Result] = []
        self._stage = SET_UP
        self._published_at = 0.0
        self._can_interrupt = False

    def execute(self) -> Result:
        """The part's record. Whatever goes wrong is in it, not raised."""
        watch, undo = Watch(), UndoLog()
        with on_signals(self._interrupt):
            try:
                try:
                    self._can_interrupt = True
                    self._set_up(watch, undo)
                    self._run_stages()
                finally:
                    self._can_interrupt = False
                status: Status = "ok"
            except BaseException as error:
                status = self._note(error)
            try:
                undo.unwind()
            except BaseException as error:
                status = self._note(error)
            leaks = undo.failures + watch.leaks()
            self.record.teardown = Teardown(not leaks, leaks, watch.imports)
            self._record_sources()
            self.record.status = status
            return self._update()

    def _interrupt(self, *_: object) -> None:
        """Once only: a second signal must not cut the unwinding short."""
        if self._can_interrupt:
            self._can_interrupt = False
            raise KeyboardInterrupt

    def _set_up(self, watch: Watch, undo: UndoLog) -> None:
        job, settings = self.job, self.job.plan.settings
        job.plan.set_environment(undo)
        with frozen_afterwards(undo):
            warm_up(job.plan, watch)
        device = find_kind(settings.device)(job.device_index)
        with watch.importing(f"the {device.kind} device"):
            device.activate()
            detected = device.match([settings.soc, *settings.presets] if settings.soc else settings.presets)
            self.record.device = device_from_json(
                as_json({"kind": device.kind, "name": device.name, **device.properties()})
            )
            if job.rendezvous:
                join(job.rendezvous, job.part, device, undo)
        record_chip(self.record, settings.soc, detected)
        self.record.environment = {**provenance.environment()}
        settings.require_dtype_on(detected)
        self.run = Run(
            settings,
            device,
            job.folder,
            undo,
            detected,
            job.part,
            sweep_folder=job.sweep_folder,
            exported=job.exported,
            importing=watch.importing,
            progress=self._report_progress,
            pass_turn=self._pass_turn,
            plan=job.plan,
        )

    def _run_stages(self) -> None:
        assert self.run
        for entry, stage in zip(self.record.stages, self.job.plan.stages.values(), strict=True):
            self._stage = entry.name
            folder = self.job.folder / entry.folder
            folder.mkdir(parents=True, exist_ok=True)
            entry.status = "running"
            self._update()
            log.info("Stage %s", self._stage)
            started = time.perf_counter()
            try:
                entry.facts = stage.run(self.run, folder) or {}
            finally:
                entry.seconds = time.perf_counter() - started
                self._record_cases()
                self._record_sources()
            if self.run.recorded_on:
                self.record.device, self.record.dtype = self.run.recorded_on, None
                record_chip(self.record, self.job.plan.settings.soc, self.run.chip)
            entry.status = "ok"
        if self.job.rendezvous and self.job.rendezvous.is_external:
            self._other_ranks = gather(replace(self._update(), status="ok"))[1:]

    def _record_sources(self) -> None:
        if self.run:
            self.run.record_imported_sources()
        self.record.sources = self.run.sources if self.run else provenance.user_sources()

    def _record_cases(self) -> None:
        self.record.cases = [record_case(case) for case in self.run.cases] if self.run else []
        failed = next((case for case in self.record.cases if case.status == "failed"), None)
        if failed and not self.record.error:
            self.record.error = Error(f"{failed.name}: {failed.reason}", self._stage)

    def _note(self, error: BaseException) -> Status:
        """Record why the run stops, and give its status."""
        log.debug("Stage %s stopped", self._stage, exc_info=error)
        if isinstance(error, KeyboardInterrupt):
            error = InterruptedRunError()
        status = error.run_status if isinstance(error, RunError) else "failed"
        self.record.error = Error(describe(error), self._stage, bad_input=isinstance(error, InputError))
        for entry in self.record.stages:
            if entry.status == "running":
                entry.status = status
        return status

    def _report_progress(self, text: str) -> None:
        self._progress(text)
        # A crash late in a long suite must not take the finished cases with it.
        if time.monotonic() - self._published_at > SECONDS_BETWEEN_RECORDS:
            self._update()

    def _update(self) -> Result:
        self._record_cases()
        # A stage may still add to what it returned, and that may hold tensors.
        stages = [replace(stage, facts=as_json(stage.facts)) for stage in self.record.stages]
        record = replace(self.record, stages=stages, unavailable=dict(UNAVAILABLE))
        self._publish([record, *self._other_ranks])
        self._published_at = time.monotonic()
        return record


@contextmanager
def on_signals(handler: Callable[..., None]) -> Iterator[None]:
    """Handle Ctrl-C, SIGTERM and SIGHUP alike. Under nohup, SIGHUP stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM, *hangup) if is_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
