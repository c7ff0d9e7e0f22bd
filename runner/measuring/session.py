"""Inside the process of a user's job: from the watcher's figures to a run's record, and to lines of progress."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from runner import units
from runner.analysis.peaks import at_peak
from runner.devices.detect import find_kind
from runner.errors import InputError, describe
from runner.measuring.optimizing import Optimizing
from runner.optimize.fused import FUSE_FROM
from runner.pipeline import Run, Stage
from runner.pipeline.plan import Plan
from runner.pipeline.record import new_record, record_chip
from runner.results import provenance
from runner.results.records import Ceiling, StepRecord
from runner.results.result import CaseResult, Error, Result, device_from_json
from runner.results.store import as_json
from runner.scripts.hooks import Hooks
from runner.scripts.watcher import Watcher
from runner.stages.flops import FlopsStage
from runner.stages.inductor import InductorStage
from runner.targets import load_target
from runner.torch_private import UNAVAILABLE
from runner.undo import UndoLog

Callback = Callable[[dict[str, Any]], object]

MOST_SECONDS_BETWEEN_RECORDS, MOST_SHARE_FOR_RECORDS = 30, 0.002
FIRST_STEPS = 8
SHARE_THAT_A_KILL_LOSES = 0.1


class Session:
    """`publish` gets the record so far, now and then and at the end."""

    current: "Session | None" = None

    def __init__(
        self, plan: Plan, folder: Path, began: float, publish: Callable[[Result], None], callback: Callback | None
    ) -> None:
        assert plan.script
        self.plan, self.script, self.folder, self.publish, self.callback = plan, plan.script, folder, publish, callback
        self.undo, self.result = UndoLog(), new_record(plan)
        self.stages = {stage.name: stage for stage in self.result.stages}
        self.watcher = Watcher(self.script, folder / self.stages["workload"].folder, self, began)
        self.optimizing = None
        if plan.optimizes_script:
            asked = plan.config["custom_ops"]
            self.optimizing = Optimizing(asked.get("fuse_from", FUSE_FROM), asked.get("graphs", True), self.undo)
        self.hooks = Hooks(self.watcher, self.undo, self.optimizing.before_call if self.optimizing else None)
        self._next_record_at, self._steps_published = 0.0, -1
        self._shown_at, self._shown = time.perf_counter(), (0, 0.0, 0.0, 0)
        self._has_finished = False

    def start(self, *, may_have_compiled: bool = False) -> None:
        Session.current = self
        self.undo.defer("the session", lambda: setattr(Session, "current", None))
        self.watcher.guarded(self.hooks.install)()
        if (inductor := self.plan.stages.get("inductor")) and inductor != InductorStage():
            self._apply_before_compiling(inductor, at_once=may_have_compiled)

    def _run(self, device: Any) -> Run:
        chip = device.match(
            [self.plan.settings.soc, *self.plan.settings.presets]
            if self.plan.settings.soc
            else self.plan.settings.presets
        )
        return Run(self.plan.settings, device, self.folder, self.undo, chip, exported=dict(os.environ))

    def _apply_before_compiling(self, inductor: Stage, *, at_once: bool) -> None:
        """By then the job has chosen its devices, and made its own settings, over which these win."""
        compile_, entry = torch.compile, self.stages["inductor"]

        def apply() -> None:
            if entry.status != "skipped":
                return
            entry.status, folder = "failed", self.folder / entry.folder
            folder.mkdir(parents=True, exist_ok=True)
            entry.facts = as_json(inductor.run(self._run(find_kind(self.plan.settings.device)()), folder))
            entry.status = "ok"

        @wraps(compile_)
        def compile_after_applying(*args: Any, **kwargs: Any) -> Any:
            try:
                apply()
            except InputError as error:
                # To go on would measure other settings than were asked for.
                self.result.error = Error(str(error), "inductor", bad_input=True)
                self.publish(self.result)
                raise SystemExit(error.exit_status) from None
            return compile_(*args, **kwargs)

        if at_once:
            apply()
        else:
            self.undo.set_attribute(torch, "compile", compile_after_applying)

    def before_first_count(self) -> None:
        flops = self.plan.stages.get("flops")
        if isinstance(flops, FlopsStage) and self.stages["flops"].status != "ok":
            if flops.hooks or flops.modules:
                from runner.stages.flops.cases import register_formulas

                register_formulas(flops, self._run(self.watcher.device), self.undo)
            self.stages["flops"].status = "ok"

    def on_fault(self, error: Exception) -> None:
        if self.result.error:
            return
        message = f"Measuring ended at step {self.watcher.number:,}, and the job went on. {describe(error)}"
        self.result.error = Error(message, "workload")
        say(self.plan.secrets.mask(message))
        with suppress(Exception), (self.folder / "runner.log").open("a") as log:
            log.write(self.plan.secrets.mask("".join(traceback.format_exception(error))))
        try:
            self._publish()
        except Exception:
            with suppress(Exception):
                self.publish(self.result)

    def after_steps(self) -> None:
        now, timed = time.perf_counter(), self.watcher.history.timed.steps
        if now >= self._next_record_at or 2 * self._steps_published < timed <= FIRST_STEPS:
            with suppress(OSError):  # On a full disk there may be room later.
                self._publish()
            wait = min(max((now - self.watcher.began) * SHARE_THAT_A_KILL_LOSES, 1), MOST_SECONDS_BETWEEN_RECORDS)
            cost = time.perf_counter() - now if timed > FIRST_STEPS else 0
            self._next_record_at, self._steps_published = now + max(wait, cost / MOST_SHARE_FOR_RECORDS), timed
        if self.script.every is not None and now - self._shown_at >= self.script.every and timed > self._shown[0]:
            self._shown_at = now
            self._show_progress()

    def _describe_device(self) -> None:
        device = self.watcher.device
        if self.result.device.kind == device.kind:
            return
        facts = {"kind": device.kind, "name": device.name, **device.properties()}
        self.result.device = device_from_json(as_json(facts))
        record_chip(self.result, self.plan.settings.soc, self._run(device).chip)
        self.result.environment = {**provenance.environment()}
        self.result.sources = provenance.user_sources()

    def _publish(self, ceiling: Callable[[StepRecord], Ceiling | None] = lambda _: None) -> None:
        self._describe_device()
        record = self.watcher.record()
        record.ceiling = ceiling(record)
        if self.optimizing:
            record.swaps, record.not_swapped = self.optimizing.witness.swaps, self.optimizing.witness.not_swapped
        known = {each.name: getattr(record, each.name) for each in fields(record)}
        trains = self.watcher.ender in ("optimizer", "backward")
        work = {"kind": "script", "script": self.script.name} | ({"step": "train"} if trains else {})
        case = CaseResult(name=self.script.name, status="ok", role="measured", work=work, **known)
        self.publish(replace(self.result, cases=[case], dtype=None, unavailable=dict(UNAVAILABLE)))

    def _show_progress(self) -> None:
        """Of this rank's timed steps since the last time."""
        watcher, sums = self.watcher, self.watcher.history.timed
        totals = sums.steps, sums.seconds, sums.flops, sums.tokens - sums.padding
        (steps, seconds, flops, tokens), self._shown = (
            (now - then for now, then in zip(totals, self._shown, strict=True)),
            totals,
        )
        preset = self.result.presets.detected
        ideal = at_peak(sums.mean_count().by_dtype, preset) if preset else None
        mfu = flops / seconds / ideal.peak if ideal else None
        figures = {"step": watcher.number - 1, "rank": watcher.rank, "seconds": seconds / steps, "mfu": mfu}
        figures |= {"flops_per_second": flops / seconds, "tokens_per_second": tokens / seconds or None}
        if not watcher.rank:
            words = [f"step {watcher.number - 1:,}", *([f"MFU {units.percent(mfu)}"] if mfu else [])]
            words += [units.flop_rate(flops / seconds), f"{units.seconds(seconds / steps)} a step"]
            say(", ".join(words + ([f"{units.count(tokens / seconds)} tokens/s"] if tokens else [])))
        try:
            if self.script.callback and not self.callback:
                self.callback = load_target(self.script.callback)
            if self.callback:
                self.callback(figures)
        except Exception as error:
            say(self.plan.secrets.mask(f"The callback failed, and is not called again. {describe(error)}"))
            self.callback = lambda _: None

    def after_fork(self) -> None:
        """A loader's worker is left alone. A child of a process that has taken no step may be a rank."""
        watcher = self.watcher
        watcher.profiling.forget()
        if watcher.number > 1 or watcher.has_work:
            self._has_finished = True
            watcher.stop()

    def finish(self) -> None:
        watcher = self.watcher
        if self._has_finished or not (watcher.number > 1 or watcher.has_work or watcher.stretch.kind != "start_up"):
            watcher.stop()
            return
        self._has_finished = True
        try:
            watcher.finish()
            self.result.sources = provenance.user_sources() | self.result.sources
            if not (watcher.history.timed.steps or watcher.record().seconds or self.result.error):
                self.result.error = Error(self._why_nothing_is_timed(), "workload")
            self._publish()
            self._publish(self._ceiling)
        except Exception as error:
            self.on_fault(error)

    def _ceiling(self, record: StepRecord) -> Ceiling | None:
        from runner.timing.ceiling import measure_ceiling

        by_dtype = record.flops.by_dtype if record.flops else {}
        return measure_ceiling(self.watcher.device, max(by_dtype, key=by_dtype.__getitem__)) if by_dtype else None

    def _why_nothing_is_timed(self) -> str:
        watcher = self.watcher
        if watcher.ender == "function" and self.script.step in self.hooks.unfound:
            return f"The function {self.script.step} was not found. workload.step takes name or pkg.module:Class.name."
        if watcher.number == 1:
            return "The job called a model, but no step ended. Set workload.step to call, or to a function of yours."
        return f"The job took {units.plural(watcher.number - 1, 'step')}, and none could be timed. Run more steps."


def say(message: str) -> None:
    with suppress(OSError, ValueError):
        print(f"mfu-runner: {message}", file=sys.stderr, flush=True)


os.register_at_fork(after_in_child=lambda: Session.current.after_fork() if Session.current else None)
