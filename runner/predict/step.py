"""Predicts a workload's step on a chip: `predict` for one job, and `Predictor` for many of the same workload."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from runner.analysis.predictions import rate_prediction
from runner.flops.counter import on_meta
from runner.layout import Layout
from runner.optimize.compile.replays import MOST_SHARE_OF_MEMORY
from runner.predict.chip import Chip, chip_model
from runner.predict.footprint import Footprint
from runner.predict.fused import import_kernels
from runner.predict.inference import as_request
from runner.predict.job import Job
from runner.predict.kernels import Collective, Kernel, Matmul
from runner.predict.schedule import Prices, step_time
from runner.predict.sharded import update_kernels
from runner.predict.stages import stages_of
from runner.predict.traced import Traced
from runner.predict.tracer import Tracer, Transform, fusing
from runner.results.presets import Preset
from runner.results.records import Count, Prediction
from runner.undo import UndoLog
from runner.workloads.counting import count_steady_step
from runner.workloads.inference import count_of_request
from runner.workloads.recipe import BuildOptions, Recipe

SHARES = {"host": "idle", "link": "communication"}
LONGEST_REPLAYED_BLOCK = 3.5e-3
"""Seconds of a forward pass. The host of an H200 kept ahead of a longer one, and no graph was captured."""
CEILING_SIZE = 8192
MOST_BATCH, MOST_TRACED_BATCH, MOST_TRIES = 2**20, 1024, 6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Counted:
    """The workload's own step, or one of the `shares` that its recipe divides it into."""

    flops: Count | None = None
    tokens: int | None = None
    shares: int = 1


def predict(
    recipe: Recipe,
    preset: Preset,
    job: Job | None = None,
    counted: Counted | None = None,
    transform: Transform | None = None,
    device: str = "meta",
) -> Prediction:
    """With its MFU, its losses and the largest batch that fits."""
    job, steps = job or Job(), []
    for part, times in recipe.parts():
        # A compiled decode step is replayed as one device graph.
        own = replace(job, graphed=True, fused=False) if job.compiled and _decodes(part) else job
        with Predictor(part, preset, transform, device) as predictor:
            steps.append((replace(predictor.predict(own), largest_batch=predictor.largest_batch(own)), times))
    prediction = as_request(steps) if len(steps) > 1 else steps[0][0]
    predictor.rate(prediction, own, counted or count_step(recipe))
    return prediction


def import_kernels_for(job: Job) -> None:
    """For a caller that watches what imports change."""
    if job.fused:
        with UndoLog() as undo:
            import_kernels(undo)


def count_step(recipe: Recipe) -> Counted:
    counts = []
    for part, times in recipe.parts():
        with on_meta(), UndoLog() as undo:
            counts.append((count_steady_step(part.build("meta", undo)), times))
    flops = count_of_request(counts) if len(counts) > 1 else counts[0][0]
    return Counted(flops, recipe.tokens, _options_of(recipe).share.parts)


def _decodes(recipe: Recipe) -> bool:
    return recipe.describe().get("step") == "decode"


def _options_of(recipe: Recipe) -> BuildOptions:
    return getattr(recipe, "options", None) or BuildOptions()


class Predictor:
    """It keeps its traces, so jobs that differ only in their sharding, accumulation or pipeline cost almost nothing.

    While it is open, operators on meta are being watched. `transform` changes each build before it is traced.
    """

    def __init__(
        self, recipe: Recipe, preset: Preset, transform: Transform | None = None, device: str = "meta"
    ) -> None:
        self._recipe, self._preset, self._transform, self._device = recipe, preset, transform, device
        self._chip = chip_model(preset)
        self._open: tuple[Job, Tracer] | None = None
        self._traces: dict[tuple[Job, int | None], Traced] = {}
        self._prices: dict[tuple[Traced, bool, bool], Prices] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def use(self, chip: Chip) -> None:
        """Another model of the same chip, for the traces already made."""
        self._chip, self._prices = chip, {}

    def traced(self, job: Job) -> Traced:
        layout = job.layout
        build = Job(Layout(1, 1, layout.context, layout.tensor, layout.expert), job.compiled, job.fused)
        build = replace(build, served=job.served, eager_embeddings=job.eager_embeddings)
        key = build, job.batch or self._recipe.describe().get("batch")
        if key not in self._traces:
            if not self._open or self._open[0] != build:
                self.__exit__()
                self._open = build, Tracer(self._recipe, self._preset, job, self._transforms(job), self._device)
            self._traces[key] = self._open[1].trace(key[1])
        return self._traces[key]

    def _transforms(self, job: Job) -> list[Transform]:
        dtype = _options_of(self._recipe).dtype
        return [*filter(None, [self._transform]), *[fusing(dtype, job.layout)] * job.fused]

    def kernels(self, job: Job) -> Counter[Kernel]:
        """Of one micro-batch and the update, without those of FSDP2."""
        traced = self.traced(job)
        kernels = Counter[Kernel]()
        for segment, count in Counter(place.segment for place in traced.places).items():
            for kernel in (each for call in segment.calls for each in call.kernels if not isinstance(each, Collective)):
                kernels[kernel] += count
        kernels.update(update_kernels(stages_of(traced, job, 1)[0][0].counted, traced))
        return kernels

    def memory(self, job: Job) -> Footprint:
        """Of the chip that holds most."""
        footprint = self._footprint(job, is_replayed=False)
        has_room = footprint.peak <= MOST_SHARE_OF_MEMORY * (self._preset.room or 0)
        return self._footprint(job, is_replayed=True) if has_room and self._replays_blocks(job) else footprint

    def _footprint(self, job: Job, *, is_replayed: bool) -> Footprint:
        traced = self.traced(job)
        footprint = Footprint(traced, job, self._preset, is_replayed=is_replayed)
        micro_batches = job.accumulation or traced.accumulation
        for stage, _ in stages_of(traced, job, micro_batches):
            footprint.add(stage, micro_batches)
        return footprint

    def _replays_blocks(self, job: Job) -> bool:
        traced = self.traced(job)
        may = job.compiled and job.fused and job.replays_blocks and job.layout.ranks == 1 and traced.needs_gradients
        if not (may and self._preset.kind == "cuda"):
            return False
        blocks = {place.segment for place in traced.places if place.unit is not None}
        if any(call.phase == "recompute" for segment in blocks for call in segment.calls):
            return False
        forward = (self._prices_of(traced, job).segment(each) for each in blocks if each.phase == "forward")
        return 0 < max((each.split.total() for each in forward), default=0) < LONGEST_REPLAYED_BLOCK

    def predict(self, job: Job) -> Prediction:
        """Time and memory alone."""
        traced, memory, preset = self.traced(job), self.memory(job), self._preset
        micro_batches, prices = job.accumulation or traced.accumulation, self._prices_of(traced, job)
        time = step_time(stages_of(traced, job, micro_batches), traced, job, prices, micro_batches)
        shares = {f"{name}_share": time.split[kind] / time.seconds for name, kind in SHARES.items() if time.seconds}
        low, high = prices.chip.interval(time.seconds, compiled=job.compiled, **shares)
        return Prediction(
            soc=preset.name,
            chips=job.layout.ranks,
            seconds=time.seconds,
            low=low,
            high=high,
            peak_memory=memory.peak,
            fits=memory.needed <= preset.room if preset.room else None,
            needed_memory=memory.needed,
            chip_memory=preset.room,
            memory=memory.picture,
            split={kind: seconds for kind, seconds in time.split.items() if seconds},
            layout=job.layout if job.layout.ranks > 1 else None,
            compiled=job.compiled,
            fused=job.fused and any(call.is_opaque for place in traced.places for call in place.segment.calls),
            basis=self._chip.basis,
            borrowed_from=self._chip.borrowed_from,
            notes=traced.notes,
        )

    def least_seconds(self, job: Job) -> float:
        """A quick floor under a job's time: its kernels alone, spread evenly over a pipeline that fills and drains."""
        traced, depth = self.traced(job), job.layout.pipeline
        rounds = (job.accumulation or traced.accumulation) + (depth - 1) / job.virtual_stages
        return self._prices_of(traced, job).busy(traced) * rounds / depth

    def rate(self, prediction: Prediction, job: Job, counted: Counted) -> None:
        """Adds its tokens, FLOPs, MFU and losses."""
        traced, layout, own = self.traced(job), job.layout, self._recipe.describe().get("batch")
        batches = counted.shares * layout.ranks / layout.sequence_parts / layout.pipeline
        batches *= (job.batch / own if job.batch and own else 1) * (job.accumulation or traced.accumulation)
        batches /= traced.accumulation
        prediction.tokens = round(counted.tokens * batches) if counted.tokens else None
        if not ((count := counted.flops) and count.by_dtype):
            return
        dtype = max(count.by_dtype, key=count.by_dtype.__getitem__)
        large = Matmul(CEILING_SIZE, CEILING_SIZE, CEILING_SIZE, dtype)
        ceiling = large.flops / self._chip.sustained({large: 1}).seconds(large) if dtype in self._preset.peak else None
        rate_prediction(prediction, count, batches, self._preset, ceiling)

    def largest_batch(self, job: Job) -> int | None:
        """0 where not even one sequence fits. Memory grows almost in a line, so a few traces find the batch."""
        traced, room = self.traced(job), self._preset.room
        if not (room and traced.batch):
            return None
        memory = self.memory(job)
        known = {0: memory.needed_by_state, traced.batch: memory.needed}
        if known[0] > room:
            return 0
        for _ in range(MOST_TRIES):
            fitting = max(size for size, needed in known.items() if needed <= room)
            too_large = min((size for size, needed in known.items() if needed > room), default=None)
            low, high = (fitting, too_large) if too_large else sorted(known)[-2:]
            if known[high] <= known[low]:
                return None
            guess = int(low + (room - known[low]) * (high - low) / (known[high] - known[low]))
            if traced.kind == "decode":  # Its cache would have to be filled again, and all grows in a line.
                return min(guess, MOST_BATCH)
            if fitting >= MOST_TRACED_BATCH:  # Masks and positions of more would take long to work out.
                return min(max(guess, fitting), MOST_BATCH)
            if (guess := min(max(guess, fitting + 1), MOST_TRACED_BATCH)) in known:
                break
            try:
                known[guess] = self.memory(replace(job, batch=guess)).needed
            except Exception:
                log.info("The inputs cannot be repeated to a batch of %d", guess, exc_info=True)
                return None
        return max(size for size, needed in known.items() if needed <= room)

    def _prices_of(self, traced: Traced, job: Job) -> Prices:
        """At the clock that the chip holds under this load. On many chips, the update is too short to change it."""
        if (key := (traced, job.graphed, job.layout.ranks == 1)) not in self._prices:
            is_decoder = job.compiled and job.graphed and traced.kind == "decode"
            stack = "decoder" if is_decoder else "fused" if job.fused and job.compiled else ""
            chip = self._chip.running(stack, in_training=traced.needs_gradients)
            first = Prices(chip, job)
            priced = [first.segment(place.segment) for place in traced.places]
            idle = sum(each.host_ends[0] for each in priced) - sum(each.split.total() for each in priced)
            self._prices[key] = Prices(chip.sustained(self.kernels(job), max(0.0, idle)), job)
        return self._prices[key]
