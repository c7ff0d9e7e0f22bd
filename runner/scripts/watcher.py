"""From what a job does, one event at a time, to its steps. `hooks.py` brings the events."""

import threading
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol

import torch

from runner.devices.base import Device
from runner.devices.detect import CLASS_NAMES, device_class
from runner.results.records import StepRecord
from runner.scripts.calls import Model, describe_call
from runner.scripts.clock import Clock, Mark
from runner.scripts.counting import Counting
from runner.scripts.history import MEASURING, TIMED, WARMUP, History, Stretch, is_among
from runner.scripts.optimizers import Optimizers
from runner.scripts.profiling import Profiling
from runner.scripts.segments import Segment
from runner.scripts.settings import STEP_ENDS, Script
from runner.torch_private import autograd

START_UP, EVALUATION, CHECKPOINT = "start_up", "evaluation", "checkpoint"
SECONDS_BETWEEN_READS = 0.25
STEPS_READ_AT_ONCE = 40
MOST_UNREAD = 256
MOST_IN_A_STEP = 100_000
SPARE_STEPS_OF_RANKS = 20
SHORT_SECONDS, SHARE_WITH_WAITS = 0.05, 0.125


class EnoughSteps(SystemExit):
    """Ends the job, with the status 0, once `steps` are timed."""


class Observer(Protocol):
    def before_first_count(self) -> None: ...

    def after_steps(self) -> None:
        """Called a few times a second, between two steps."""

    def on_fault(self, error: Exception) -> None: ...


class Watcher:
    def __init__(self, script: Script, folder: Path, observer: Observer, began: float) -> None:
        """`began` is the job's start by `perf_counter`. `folder` gets the profile's trace."""
        self.script, self.observer, self.began = script, observer, began
        self.is_shut = False
        """Inside a model call or a backward pass, whose own calls are no events. For good once it has stopped."""
        self.has_stopped = False
        self.thread = threading.get_ident()
        self.ender = "call" if script.step == "auto" else script.step if script.step in STEP_ENDS else "function"
        self.clock, self.profiling = Clock(), Profiling(folder, script.profile)
        self.counting = Counting(self._fault_in_count, observer.before_first_count)
        self.history = History(script.steps)
        self.stretch = Stretch(START_UP, (began, None))
        self.rank, self.ranks = 0, 1
        self.in_function = self.has_fetches = False
        self._fault: Exception | None = None
        self._begin_anew()

    def _begin_anew(self) -> None:
        self.number = 1
        self.segment: Segment | None = None
        """None between two steps."""
        self.has_work = self.ends_after_backward = False
        self._optimizers = Optimizers()
        self._without_gradients: set[Hashable] = set()
        self._routine: set[Hashable] = set()
        self._first_node, self._nodes = 0, None  # type: int, int | None
        self._gap_start: Mark | None = None
        """Since when the job may have been fetching, if it has no loader that shows that."""
        self._waits: list[tuple[Mark, Mark]] = []
        self._times_waits, self._began_step = True, 0.0
        self._was_paused = self._was_paused_before = self._is_settling = self._is_compiling = False
        self._read_at, self._accumulates = 0.0, False

    @property
    def device(self) -> Device:
        return device_class(self.clock.place.type)(self.clock.place.index or 0)

    @property
    def _times_gaps(self) -> bool:
        return self._times_waits and not self.has_fetches

    def end_steps_at(self, ender: str) -> None:
        """The job turns out to train, so the calls so far were no steps."""
        if self.script.step != "auto" or self.ender in (ender, "optimizer"):
            return
        self.ender = ender
        if self.number > 1:
            self._drop_instruments()
            self.profiling.forget()
            self.counting = Counting(self._fault_in_count, self.observer.before_first_count)
            self.history, self.stretch = History(self.script.steps), Stretch(START_UP, (self.began, None))
            self._begin_anew()

    def call(self, model: Model, is_training: bool, named: Iterable[tuple[str, Any]]) -> None:
        has_gradients = torch.is_grad_enabled()
        if has_gradients:
            model.is_trained = True
        elif self._is_evaluation(model, is_training):
            self.pause(EVALUATION)
            return
        if live := self.counting.live:
            live.pause()
        try:
            if self.clock.is_capturing():
                self.spoil()
                named = ()
            call = describe_call(model, has_gradients, named)
        finally:
            if live:
                live.resume()
        self.see(call.place)
        if self.segment and self.segment.calls:
            self.segment.calls.append(call)
            self._require_steps(len(self.segment.calls))
            return
        self.after_fetch(self._gap_start)
        self._accumulates |= self.has_work
        self._cut("call", Segment(call.head, [call]))
        self.has_work = True

    def _is_evaluation(self, model: Model, is_training: bool) -> bool:
        """A call without gradients is part of the step if the last step made it too, as a teacher's is."""
        if self.ender in ("call", "function"):
            return self.ender == "function" and not self.in_function
        self._without_gradients.add(model.key)
        return model.key not in self._routine or (model.is_trained and not is_training and not self.has_work)

    def see(self, place: torch.device | None) -> None:
        """The device is that of the first step."""
        if self.number == 1 and place and place.type in CLASS_NAMES and place.type != "cpu":
            self.clock.use(place)

    def after_call(self) -> None:
        if self.ender == "call":
            self.end_step()

    def before_backward(self, accumulates: bool) -> None:
        if accumulates:
            self.end_steps_at("backward")
        if not self.segment:
            self._cut("call", Segment("step"))
        self.has_work = True
        if self._nodes is None:
            self._nodes = self._node_number() - self._first_node
        if self.counting.live:
            self.counting.live.set_key()

    def after_backward(self, accumulates: bool) -> None:
        if self.counting.shadows:
            self.counting.shadows.run_backward()
        if accumulates:
            self._cut("backward", Segment("backward"))
            self._gap_start = self.clock.mark() if self._accumulates and self._times_gaps else None
        if self.ends_after_backward or (accumulates and self.ender == "backward"):
            self.end_step()

    def after_optimizer(self, optimizer: int, is_in_backward: bool) -> None:
        self.end_steps_at("optimizer")
        if self.ender != "optimizer" or not self._optimizers.ends_step(optimizer):
            return
        if is_in_backward:
            self.ends_after_backward = True
        elif self.has_work or self._without_gradients:
            self.end_step()
        elif self.segment and self.number == 2:
            # A second optimizer has shown itself, whose work belongs to the first step.
            self.counting.abandon()
            self._begin_step(after=WARMUP)

    def before_function(self) -> None:
        self.in_function = True
        if not self.segment:
            self._cut("call", Segment("step"))

    def before_fetch(self) -> Mark | None:
        if not self.has_fetches:
            self.has_fetches, self._waits, self._gap_start = True, [], None
        return self.clock.mark() if self.segment and self._times_waits else None

    def after_fetch(self, start: Mark | None) -> None:
        if start and self.segment and len(self._waits) < MOST_IN_A_STEP:
            self._waits.append((start, self.clock.mark()))

    def pause(self, kind: str) -> None:
        """An evaluation or a checkpoint. It ends at the next step's first work."""
        self._was_paused = True
        if self.stretch.kind == kind:
            return
        self._drop_instruments()
        if self.has_work:
            self.stretch.kind = kind
        elif self.segment:
            self.segment, self.stretch, self._waits = None, Stretch(kind, self.stretch.start), []
        else:
            self._next_stretch(kind)

    def spoil(self) -> None:
        """This step compiles or captures, so it is neither timed nor counted."""
        self._drop_instruments()
        self._is_compiling = True

    def _drop_instruments(self) -> None:
        self.counting.abandon()
        # Only the thread that started the profiler can stop it.
        if threading.get_ident() == self.thread and not self.clock.is_capturing():
            self.profiling.stop(keep=False)

    def _next_stretch(self, kind: str) -> Stretch:
        ended = self.stretch
        ended.end = self.clock.mark()
        self.history.unread.append(ended)
        self.stretch = Stretch(kind, ended.end)
        return ended

    def _cut(self, closer: str, following: Segment | None) -> None:
        if self.segment:
            self.segment.closer = closer
            self.segment.nodes = self._node_number() - self._first_node if self._nodes is None else self._nodes
            self.stretch.segments.append(self.segment)
            self._require_steps(len(self.stretch.segments))
        elif following:
            self._next_stretch(TIMED)
            self.counting.begin_step(self.number, self.number > self.script.warmup and not self._is_compiling)
        self.segment, self._nodes, self._gap_start = following, None, None
        if following:
            self.counting.begin(following, self.history.knowledge, self.clock.place.type)
            self._first_node = self._node_number()

    def _node_number(self) -> int:
        live = self.counting.live
        return int(autograd.next_node_number()) - (live.own_nodes if live else 0)

    def _require_steps(self, held: int) -> None:
        if held > MOST_IN_A_STEP:
            raise LookupError(f"no step ended in {MOST_IN_A_STEP:,} calls. Say what ends one with workload.step")

    def end_step(self) -> None:
        if not self.segment:
            self._cut("call", Segment("step"))
        self._cut("step", None)
        step, was_profiled = self.stretch, self.profiling.is_on
        was_counted = self.counting.end_step()
        if self._fault:
            raise self._fault
        if was_profiled:
            name = f"trace_rank{self.rank}.json" if self.rank else "trace.json"
            self.profiling.stop(keep=not self._is_compiling, name=name)
        if self.number == 1 and torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._classify(step, was_counted, was_profiled)
        step.number, step.fetches = self.number, self._waits if self._times_waits else None
        self._next_stretch(TIMED)
        self.number += 1
        self._routine, self._without_gradients, self._waits = self._without_gradients, set(), []
        self.has_work = self.ends_after_backward = False
        has_read = self._read_now_and_then()
        if self._has_enough():
            raise EnoughSteps(0)
        self._begin_step(after=MEASURING if has_read or step.kind != TIMED else None)

    def _classify(self, step: Stretch, was_counted: bool, was_profiled: bool) -> None:
        # A step after a pause has lost its start. But a job that pauses after each step has no others.
        is_cold = self._is_compiling or (self._was_paused and not self._was_paused_before)
        if step.kind == TIMED and (is_cold or self.number <= self.script.warmup):
            step.kind = WARMUP
        elif step.kind == TIMED and (was_counted or was_profiled or self._is_settling):
            step.kind, step.is_only_counted = MEASURING, was_counted
        # The others may wait in the next step for a rank that took longer over this one. An idle chip slows down.
        self._is_settling = self.ranks > 1 and (was_counted or was_profiled or self._is_compiling)
        self._is_settling |= was_profiled and self.clock.place.type != "cpu"
        self._was_paused_before = self._was_paused and self.number > 1
        self._was_paused = self._is_compiling = False

    def _read_now_and_then(self) -> bool:
        now = perf_counter()
        is_due = now - self._read_at > SECONDS_BETWEEN_READS or len(self.history.unread) > MOST_UNREAD
        is_early = self.number <= STEPS_READ_AT_ONCE + self.script.warmup
        if not (is_due or is_early) or self.clock.is_capturing():
            return False
        self._read_at = now
        self.history.catch_up()
        self.observer.after_steps()
        return True

    def _has_enough(self) -> bool:
        if (wanted := self.script.steps) is None:
            return False
        taken = self.number - 1 - self.script.warmup
        # Ranks must stop at one step, or those that go on would wait for ever. So they go by no count of their own.
        if self.ranks > 1:
            return taken >= wanted + SPARE_STEPS_OF_RANKS
        has_profile = self.profiling.attempts or not self.profiling.is_wanted
        return bool(self.history.timed.steps >= wanted and has_profile) or taken > 2 * wanted + 100

    def _begin_step(self, after: str | None) -> None:
        """`after` is the kind of the time since the last step ended, unless that is part of this step."""
        after_warmup = self.number - self.script.warmup
        is_profiled = self.profiling.is_due(after_warmup, self.history.operators) and not self.clock.is_capturing()
        if after:
            self.stretch.kind = after
            self._next_stretch(TIMED)
        if is_profiled:
            self.profiling.start(self.device, self.number, self.ranks, self.history.operators)
            self.history.watched.setdefault(self.number, None)
        self.counting.begin_step(self.number, after_warmup > 0 and not is_profiled)
        self.segment = Segment("step")
        # An event costs tens of microseconds. Short steps are many, so some of them give the mean wait.
        is_short, self._began_step = self.stretch.start[0] - self._began_step < SHORT_SECONDS, self.stretch.start[0]
        is_sampled = is_short and not self.clock.is_free and after_warmup > STEPS_READ_AT_ONCE
        self._times_waits = not is_sampled or is_among(self.number, SHARE_WITH_WAITS)
        self._nodes, self._gap_start = None, self.stretch.start if self._times_gaps else None
        self.counting.begin(self.segment, self.history.knowledge, self.clock.place.type)
        self._first_node = self._node_number()

    def _fault_in_count(self, error: Exception) -> None:
        """It comes from inside an operator, where the count's kernels cannot be taken away."""
        self._fault = self._fault or error
        if self.counting.live:
            self.counting.live.stop()

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A fault of ours ends the measuring, never the job."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.has_stopped:
                return None
            try:
                return function(*args, **kwargs)
            except EnoughSteps:
                self.stop()
                raise
            except Exception as error:
                self.stop()
                self.observer.on_fault(error)
                return None

        return call

    def stop(self) -> None:
        self.has_stopped = self.is_shut = True
        for end in (self.counting.abandon, lambda: self.profiling.stop(keep=False)):
            try:
                end()
            except Exception as error:
                self.observer.on_fault(error)

    def finish(self) -> None:
        """Once the job is over, when waiting for the device costs nothing."""
        self.stop()
        if not self.segment and self.stretch.kind != TIMED:
            self._next_stretch(TIMED)
        if self.number > 1:
            self.device.synchronize()
        self.history.catch_up()

    def record(self) -> StepRecord:
        record = self.history.record(perf_counter() - self.began)
        flops = self.history.watched.get(self.profiling.number or 0)
        record.profile = self.profiling.profile(record, flops, self.history.usual_lead)
        record.memory = self.profiling.memory
        if record.job:
            record.job.ends_at, record.job.rank, record.job.ranks = self.ender, self.rank, self.ranks
        if self.number > 1 and self.device.is_accelerator:
            record.peak_memory = self.device.peak_memory()
        return record
