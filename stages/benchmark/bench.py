"""Measures one case after another: check, warm up, sample, then memory, energy and the profile."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count
from pathlib import Path
from time import perf_counter

from runner.devices.base import Budget
from runner.errors import ImpossibleError
from runner.parallel.traffic import by_dimension, calls_made
from runner.pipeline import Case, Run
from runner.pipeline.case import Verifiable
from runner.profiles.attribution import Attribution
from runner.profiles.lines import marking_lines
from runner.profiles.marks import map_of, marking, modules_of
from runner.profiles.recording import profile_step, record_kernels
from runner.results.records import Ceiling, Count, MemoryPicture, Profile, StepRecord
from runner.stages.benchmark import BenchmarkStage
from runner.stages.benchmark.metrics import choose_metrics
from runner.stages.benchmark.turns import taking_turns
from runner.timing.ceiling import Ceilings, require_plausible
from runner.timing.memory import allocated
from runner.timing.memory_picture import memory_picture
from runner.timing.modes import keep_busy
from runner.timing.recompiles import forbid_giving_up
from runner.timing.sampling import Sampler
from runner.timing.telemetry import Monitor
from runner.timing.timer import Timer
from runner.traces.costs import Costs
from runner.workloads.hf.attentions import other_attentions
from runner.workloads.inference import token_times
from runner.workloads.instance import Instance
from runner.workloads.timed import Timed, time_in_turn

# The trace of a longer request takes minutes to read.
MOST_TOKENS_PROFILED = 256


class Bench:
    def __init__(self, settings: BenchmarkStage, run: Run, folder: Path, monitor: Monitor) -> None:
        self.settings, self.run, self.device, self.monitor = settings, run, run.device, monitor
        self.ceilings = Ceilings(run.device, run.sweep_folder, run.alone_on_device)
        self.timer_for = cache(partial(Timer, run.device))
        self.traces = chain([folder / "trace.json"], (folder / f"trace_{number}.json" for number in count(1)))

    def measure(self, case: Case) -> None:
        settings, device, record = self.settings, self.device, case.record
        wanted = case.needs.metrics if settings.metrics is None else settings.metrics
        record.metrics = metrics = choose_metrics(wanted, settings.baseline)
        ceiling, sampler = self._ceiling(record, metrics), self._sampler(case)
        # The timer's buffer is taken first, so that it is no part of the case's peak memory.
        timer = self.timer_for(self._mode(case))
        allocated_before = allocated(device) if "peak_memory" in metrics else None
        with case.open(device.torch_device, "candidate") as instance, ExitStack() as lock:
            with ExitStack() as beside:
                every = self._first_calls(case, instance, beside, has_baseline="latency_base" in metrics)
                lock.enter_context(self.run.alone_on_device())
                with taking_turns(self.run, lock) as turns:
                    sampler = replace(sampler, turns=turns, now=turns.now) if turns else sampler
                    seconds, *baseline = time_in_turn(timer, every, sampler)
                del every[1:]
            if not seconds.median:
                case.skip("It launches no kernel, so it has no kernel time. Try benchmark.mode=operator.")
                return
            record.seconds, record.baseline_seconds = seconds, next((each for each in baseline if each.median), None)
            if instance.requests:
                record.token_times = token_times(instance.requests[-len(seconds.samples) :])
            record.ceiling, record.telemetry = ceiling, self.monitor.summary(sampler.began, perf_counter())
            only_launches = timer.mode == "wrapper" and device.is_accelerator
            if ceiling and record.flops and not record.flops.by_call and not only_launches:
                require_plausible(device, record.flops.by_dtype, seconds.median, ceiling)
            record.peak_memory = every[0].last_step(allocated_before)
            record.energy = every[0].energy(self.monitor, self.run.agree) if "energy" in metrics else None
            is_profiled = case.needs.profile and instance.new_tokens <= MOST_TOKENS_PROFILED
            if is_profiled if settings.profile is None else settings.profile:
                usual_seconds = seconds.median if timer.mode in ("operator", "graph") else None
                record.profile = self._profile(record, every[0], sampler.budget, usual_seconds)
                record.memory = self._memory(every[0], record.peak_memory) if record.peak_memory else None

    def _mode(self, case: Case) -> str:
        mode, decoding = self.settings.mode or case.needs.mode, case.record.decoding
        if mode != "operator" and case.recipe.describe().get("step") == "generate":
            raise ImpossibleError(f"A generate step waits for its tokens, so it has no benchmark.mode={mode}.")
        # One graph cannot be captured in another, and its replay is what graph mode would time.
        return "operator" if mode == "graph" and decoding and decoding.has_graph else mode

    def _sampler(self, case: Case) -> Sampler:
        settings, agree = self.settings, self.run.agree if self.run.part.ranks > 1 else None
        budget = self.device.operator_budget if case.needs.short_budget else self.device.model_budget
        budget = replace(budget, sampling=settings.budget, overtime=0) if settings.budget else budget
        return Sampler(budget, settings.precision, settings.warmup, settings.iters, agree)

    def _ceiling(self, record: StepRecord, metrics: list[str]) -> Ceiling | None:
        """Only matmuls are compared with it."""
        by_dtype = record.flops.by_dtype if record.flops else {}
        is_wanted = any(by_dtype.values()) and ("mfu" in metrics or "tflops" in metrics)
        return self.ceilings.get(max(by_dtype, key=by_dtype.__getitem__)) if is_wanted else None

    def _first_calls(self, case: Case, instance: Instance, beside: ExitStack, *, has_baseline: bool) -> list[Timed]:
        """The candidate, then any baseline. That has tensors of its own, since either may write to its inputs."""
        device, checked = self.device, case.recipe if isinstance(case.recipe, Verifiable) else None
        opened = case.open(device.torch_device, "reference")
        reference = beside.enter_context(opened) if has_baseline or checked else None
        # Watching slows a step, so it covers only these untimed ones.
        with forbid_giving_up(), device.watch_fallbacks() as fallbacks:
            every = [Timed(instance, device, reference if checked else None)]
            every += [Timed(reference, device, instance if checked else None)] if reference and has_baseline else []
        case.record.cpu_fallbacks = fallbacks
        if checked and reference:
            case.record.check = checked.verify(reference, instance)
        if not has_baseline:
            beside.close()
        return every

    def _profile(self, record: StepRecord, timed: Timed, budget: Budget, usual_seconds: float | None) -> Profile | None:
        if budget.sustain and self.settings.warmup is None:
            # The profiler's first start is slow, and the clocks would recover meanwhile.
            record_kernels(self.device, self.device.synchronize)
            keep_busy(self.device, timed.step, budget.sustain / 2, self.run.agree)
        timed.inputs.restore()
        instance, count, trace = timed.instance, record.flops or Count(), next(self.traces)
        paths, record.other_attentions = modules_of(instance.module), other_attentions(instance.module)
        modules = map_of(paths)
        explain = partial(Attribution.explain, cost_of=Costs(), modules=modules, model_flops=count.model)
        explain = partial(explain, may_have_breaks=not record.compile or bool(record.compile.breaks))
        step = marking_lines(modules.stacks)(instance.step)
        profile = partial(profile_step, self.device, step, trace, count.by_operator, usual_seconds)
        with marking(paths):
            if not self.run.dimension_of:
                return profile(explain=explain)
            with calls_made(self.run.dimension_of) as calls:
                return profile(partial(by_dimension, calls), explain)

    def _memory(self, timed: Timed, peak: int) -> MemoryPicture | None:
        instance = timed.instance
        timed.inputs.restore()
        instance.rewind()
        if not instance.runs_own_backward:
            instance.drop_gradients()
        return memory_picture(self.device, instance.step, instance, modules_of(instance.module), peak)
