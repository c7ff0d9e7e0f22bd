"""Measures one case after another: check, warm up, sample, then memory, energy and the profile."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from runner.devices.base import Budget
from runner.pipeline import Case, Facts, Run
from runner.pipeline.case import Verifiable
from runner.profiles.breakdown import break_down
from runner.stages.benchmark import metrics as metric_names
from runner.timing import timers
from runner.timing.ceiling import Ceilings
from runner.timing.gauge import read_gauges
from runner.timing.recompiles import forbid_compiling, forbid_giving_up
from runner.timing.sampling import Sampler, Take, summarise
from runner.timing.telemetry import Monitor
from runner.timing.timed import Timed
from runner.timing.timers import Step

if TYPE_CHECKING:
    from runner.stages.benchmark import BenchmarkStage

log = logging.getLogger(__name__)

# The energy counter moves about ten times a second.
ENERGY_SECONDS = 2.0


def measure_cases(settings: BenchmarkStage, run: Run, folder: Path) -> Facts:
    run.device.empty_cache()
    with Monitor(run.device) as monitor:
        run.for_each_case(Bench(settings, run, folder, monitor).measure)
    chosen = {name for case in run.cases if "seconds" in case.facts for name in case.facts["metrics"]}
    if "energy" in chosen and not monitor.tells_energy:
        log.warning("Energy is unknown: no library of the vendor's reads an energy counter on this device.")
    return {"metrics": [name for name in metric_names.METRICS if name in chosen]}


@dataclass
class Plan:
    """The settings for one case, with the defaults filled in."""

    mode: str
    metrics: list[str]
    budget: Budget
    profile: bool


@dataclass
class Bench:
    settings: BenchmarkStage
    run: Run
    folder: Path
    monitor: Monitor
    traces: list[Path] = field(default_factory=list)
    kernel_timers: timers.KernelTimers | None = None

    @cached_property
    def ceilings(self) -> Ceilings:
        return Ceilings(self.run)

    def measure(self, case: Case) -> None:
        plan, device = self._plan(case), self.run.device
        facts: Facts = {"metrics": plan.metrics, "ceiling": self._ceiling(case, plan)}
        if plan.mode == "kernel":  # Its buffer is taken first, so that it is no part of the case's peak memory.
            self.kernel_timers = self.kernel_timers or timers.KernelTimers(device)
        device.reset_peak_memory()
        held_before = device.peak_memory()
        with case.open(device.torch_device, "candidate") as instance, ExitStack() as opened:
            candidate = opened.enter_context(Timed(instance, device))
            with ExitStack() as beside:
                every = [candidate, *self._open_and_check(case, plan, candidate, beside)]
                # Watching slows a step, so it covers only this first, untimed one.
                with forbid_giving_up(), device.watch_fallbacks() as fallbacks:
                    for timed in every:
                        timed.first_step(is_verified=isinstance(case.recipe, Verifiable))
                opened.enter_context(self.run.alone_on_device())
                facts |= self._time(plan, every) | {"cpu_fallbacks": list(fallbacks)}
            if not facts["seconds"]["median"]:
                case.skip("It launches no kernel, so it has no kernel time. Try benchmark.mode=operator.")
                return
            case.facts |= facts
            self._require_plausible(case, plan)
            facts |= self._observe(case, plan, candidate, facts["seconds"], held_before)
        case.facts |= facts

    def _require_plausible(self, case: Case, plan: Plan) -> None:
        only_launches = plan.mode == "wrapper" and self.run.device.is_accelerator
        if (
            (ceiling := case.facts["ceiling"])
            and not only_launches
            and (flops := case.record.flops)
            and not flops.by_call
        ):
            by_dtype, seconds = flops.by_dtype, case.facts["seconds"]["median"]
            self.ceilings.require_plausible(by_dtype, seconds, ceiling["flops"])

    def _plan(self, case: Case) -> Plan:
        settings, device = self.settings, self.run.device
        wanted = case.needs.metrics if settings.metrics is None else settings.metrics
        budget = device.operator_budget if case.needs.short_budget else device.model_budget
        return Plan(
            mode=settings.mode or case.needs.mode,
            metrics=metric_names.choose_metrics(wanted, settings.baseline),
            budget=replace(budget, sampling=settings.budget, overtime=0) if settings.budget else budget,
            profile=case.needs.profile if settings.profile is None else settings.profile,
        )

    def _open_and_check(self, case: Case, plan: Plan, candidate: Timed, beside: ExitStack) -> list[Timed]:
        """The baseline, if one is timed. It has tensors of its own, since either may write to its inputs."""
        has_baseline, device = "latency_base" in plan.metrics, self.run.device
        if not has_baseline and not isinstance(case.recipe, Verifiable):
            return []
        reference = beside.enter_context(case.open(device.torch_device, "reference"))
        baseline = [beside.enter_context(Timed(reference, device))] if has_baseline else []
        if isinstance(case.recipe, Verifiable):
            case.facts["check"] = case.recipe.verify(reference, candidate.instance)
        if not has_baseline:
            beside.close()
        return baseline

    def _time(self, plan: Plan, instances: Sequence[Timed]) -> Facts:
        run, settings = self.run, self.settings
        agree = run.agree if run.part.ranks > 1 else None
        sampler = Sampler(plan.budget, settings.precision, settings.warmup, settings.iters, agree)
        started = perf_counter()
        with forbid_giving_up():
            take = self._timer(plan.mode, instances)
            # The profiler is slow to start, so an accelerator's kernels are warmed up by the clock.
            is_profiled = plan.mode == "kernel" and run.device.is_accelerator
            warmup = sampler.warm_up(self._timer("operator", instances) if is_profiled else take, calls=1)
        sampling = perf_counter()
        with forbid_compiling():
            series, stopped = sampler.sample(take, len(instances))
        ended = perf_counter()
        how = {
            "mode": plan.mode,
            "equivalent": self._equivalent(plan.mode, instances),
            "stopped": stopped,
            "warmup": warmup,
            "spent": ended - started,
            "gauge": None if run.device.is_accelerator else read_gauges(),
        }
        candidate, *baseline = ({**summarise(samples), **how} for samples in series)
        return {
            "seconds": candidate,
            "baseline_seconds": next((seconds for seconds in baseline if seconds["median"]), None),
            "telemetry": self.monitor.summary(sampling, ended),
        }

    def _equivalent(self, mode: str, instances: Sequence[Timed]) -> str | None:
        if mode == "graph" and any(timed.inputs for timed in instances):
            return timers.ONE_REPLAY
        return None if self.run.device.is_accelerator else timers.HOST_EQUIVALENTS.get(mode)

    def _timer(self, mode: str, instances: Sequence[Timed]) -> Take:
        device = self.run.device
        steps: list[Step] = [timed.instance.step for timed in instances]
        writes_inputs = any(timed.inputs for timed in instances)
        timer = partial(timers.wrapper_timer if mode == "wrapper" else timers.operator_timer, device)
        if mode == "graph":
            for instance in (timed.instance for timed in instances):
                for group in instance.optimizer.param_groups if instance.adds_optimizer else ():
                    group["capturable"] = True
            if not writes_inputs:
                return timers.graph_timer(device, steps, in_lockstep=self.run.part.ranks > 1)
            steps = [timed.capture() for timed in instances]
        take = self.kernel_timers if mode == "kernel" and self.kernel_timers else timer
        restores = [timed.inputs.restore for timed in instances]
        return timers.restoring(take, steps, restores) if writes_inputs else take(steps)

    def _observe(self, case: Case, plan: Plan, timed: Timed, seconds: Facts, held_before: int | None) -> Facts:
        """What is measured on the candidate alone, with the baseline closed."""
        # An operator has no state but its inputs, so its check still holds.
        check, wants_peak = not isinstance(case.recipe, Verifiable), "peak_memory" in plan.metrics
        peak = self._last_step(timed, held_before, check) if check or wants_peak else None
        return {
            "peak_memory": peak if wants_peak else None,
            "energy": self._step_energy(timed) if "energy" in plan.metrics else None,
            "profile": self._profile(case, plan, timed, seconds) if plan.profile else None,
        }

    def _last_step(self, timed: Timed, held_before: int | None, check: bool) -> int | None:
        """Gives its peak memory."""
        device = self.run.device
        device.empty_cache()
        device.reset_peak_memory()
        timed.step(" after timing" if check else None)
        device.synchronize()
        peak = device.peak_memory()
        if not peak or held_before is None:
            return None
        own = peak - held_before + timed.instance.preallocated_bytes - timed.spare_bytes
        return own if own > 0 else None

    def _step_energy(self, timed: Timed) -> float | None:
        joules = self._energy(timed.step)
        return joules - (self._energy(timed.inputs.restore) or 0) if joules and timed.inputs else joules

    def _energy(self, step: Step) -> float | None:
        if not self.run.agree(self.monitor.tells_energy):
            return None
        started = perf_counter()
        calls = self._keep_busy(step, ENERGY_SECONDS)
        ended = perf_counter()
        watts = self.monitor.watts(started, ended)
        return watts and watts * (ended - started) / calls

    def _keep_busy(self, step: Step, seconds: float) -> int:
        until, calls = perf_counter() + seconds, 0
        while not self.run.agree(perf_counter() >= until):
            step()
            calls += 1
        self.run.device.synchronize()
        return calls

    def _profile(self, case: Case, plan: Plan, timed: Timed, seconds: Facts) -> Facts | None:
        device = self.run.device
        if plan.budget.sustain and self.settings.warmup is None:
            # The profiler's first start is slow, and the clocks would recover meanwhile.
            device.record_kernels(device.synchronize)
            self._keep_busy(timed.step, plan.budget.sustain / 2)
        self.traces.append(self.folder / (f"trace_{len(self.traces)}.json" if self.traces else "trace.json"))
        self.folder.mkdir(parents=True, exist_ok=True)
        take, walls = timers.operator_timer(device, [timed.instance.step]), []
        timed.inputs.restore()
        device.synchronize()
        kernels = device.record_kernels(lambda: walls.extend(take(1)[0]), self.traces[-1])
        if not kernels:
            return None
        # The profiler slows the host, which would show as idle time that the timed steps did not have.
        step_seconds = min(walls[0], seconds["median"]) if plan.mode in ("operator", "graph") else walls[0]
        counted = asdict(case.record.flops)["by_operator"] if case.record.flops else {}
        return {**break_down(kernels, step_seconds, counted), "trace": self.traces[-1].name}

    def _ceiling(self, case: Case, plan: Plan) -> Facts | None:
        """Only matrix work is compared with it."""
        by_dtype = case.record.flops.by_dtype if case.record.flops else {}
        if not any(by_dtype.values()) or not {"mfu", "tflops"} & set(plan.metrics):
            return None
        return self.ceilings.get(max(by_dtype, key=by_dtype.__getitem__))
