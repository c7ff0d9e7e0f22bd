"""Searches layout, micro-batch, accumulation and checkpointing for the fastest step that fits."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from typing import Any

from runner.errors import ImpossibleError
from runner.layout import Layout
from runner.predict.job import Job
from runner.predict.step import Predictor
from runner.results.presets import Preset
from runner.results.records import Prediction
from runner.workloads.training import MOST_MICRO_BATCHES

USUAL_HOST_CHIPS = 8
MOST_CONTEXT, MOST_STAGES, MOST_DOUBLINGS = 64, 32, 14
LEAST_TOKENS_A_RANK = 2048
"""Of a sequence. Dividing it further over `context` only adds messages."""
MARGIN = 1.05
"""A larger batch may make a split that much faster than the batches that fit in a smaller split."""

Split = tuple[int, int, int]
"""The sizes of tensor, context and expert."""


@dataclass
class Option:
    job: Job
    checkpointing: Any
    prediction: Prediction

    @property
    def seconds(self) -> float:
        return self.prediction.seconds or 0.0


@dataclass
class Planner:
    predictors: Mapping[Any, Predictor]
    """By the value of `workload.checkpointing`, the one that recomputes least first."""
    preset: Preset
    job: Job
    """The code that runs, which is not searched."""
    fixed: Collection[str] = ()
    """The sizes that stay as in the job's layout."""
    seq: int | None = None
    has_batch: bool = True
    accumulates: bool = True

    def __post_init__(self) -> None:
        self._unsuited: set[Split] = set()
        self.has_tried = False
        """Whether any layout divided the chips, the model and the global batch."""

    def best(self, chips: int, global_batch: int, most: int) -> list[Option]:
        """The fastest first, and of each division of the model only its fastest."""
        found: dict[tuple[Split, int], Option] = {}

        def to_beat() -> float:
            return sorted(each.seconds for each in found.values())[most - 1] if len(found) >= most else inf

        too_slow: list[Split] = []
        for checkpointing, predictor in self.predictors.items():
            with predictor:
                for split in self._splits(chips):
                    # More splitting and more recomputing only add to the work.
                    if any(all(size >= least for size, least in zip(split, each, strict=True)) for each in too_slow):
                        continue
                    floors = []
                    for jobs in self._by_batch(predictor, chips, global_batch, split):
                        floors += (least := [predictor.least_seconds(job) for job in jobs])
                        gained = fits = False
                        for floor, job in sorted(zip(least, jobs, strict=True), key=lambda pair: pair[0]):
                            rival = found.get(key := (split, job.layout.pipeline))
                            limit = min(to_beat(), rival.seconds if rival else inf)
                            if floor < limit and self._fits(predictor, job):
                                option, fits = Option(job, checkpointing, predictor.predict(job)), True
                                if option.seconds < limit:
                                    found[key], gained = option, True
                        if not (gained or (not fits and self._may_gain(predictor, jobs, least, floors))):
                            break
                    if floors and min(floors) > MARGIN * to_beat():
                        too_slow.append(split)
        return sorted(found.values(), key=lambda each: each.seconds)[:most]

    def _may_gain(self, predictor: Predictor, jobs: list[Job], least: list[float], floors: list[float]) -> bool:
        """Whether a larger batch is worth a trace, though this one was too slow to be tried."""
        earlier = floors[: -len(least)]
        is_improving = not earlier or MARGIN * min(least) < min(earlier)
        return is_improving and any(self._fits(predictor, job) for job in jobs)

    def fewest_chips(self, chips: int, global_batch: int) -> int | None:
        """Of twice as many, four times as many and so on. The global batch grows where it must."""
        *_, predictor = self.predictors.values()
        with predictor:
            for more in (chips << power for power in range(1, MOST_DOUBLINGS)):
                for split in self._splits(more):
                    sizes = self._by_batch(predictor, more, global_batch * more // chips, split)
                    if any(self._fits(predictor, job) for job in next(sizes, [])):
                        return more
        return None

    def _fits(self, predictor: Predictor, job: Job) -> bool:
        self.has_tried = True
        return predictor.memory(job).needed <= (self.preset.room or inf)

    def _sizes(self, name: str, chips: int, most: float) -> list[int]:
        if name in self.fixed:
            return [getattr(self.job.layout, name)]
        return [size for size in range(1, int(min(chips, max(1, most))) + 1) if not chips % size]

    def _splits(self, chips: int) -> Iterator[Split]:
        host = self.preset.links.get("host")
        splits = product(
            self._sizes("tensor", chips, host.chips.value if host and host.chips else USUAL_HOST_CHIPS),
            self._sizes("context", chips, min(MOST_CONTEXT, (self.seq or 0) / LEAST_TOKENS_A_RANK)),
            self._sizes("expert", chips, chips),
        )
        for split in sorted(splits, key=lambda each: (each[0] * each[1], each[2])):
            # What a size does not divide, its multiples do not either.
            if not any(all(size % bad == 0 for size, bad in zip(split, each, strict=True)) for each in self._unsuited):
                yield split

    def _by_batch(self, predictor: Predictor, chips: int, global_batch: int, split: Split) -> Iterator[list[Job]]:
        """The jobs of each micro-batch that divides the global one, the smallest first."""
        tensor, context, expert = split
        layouts = [
            layout
            for pipeline in self._sizes("pipeline", chips, MOST_STAGES)
            for replicas in self._sizes("replicas", chips, chips)
            if not (layout := Layout(chips, replicas, context, tensor, expert, pipeline=pipeline)).why_not_the_ranks()
        ]
        for batch in _batches(global_batch if self.has_batch else 1):
            jobs = []
            for layout in layouts:
                accumulation, left = divmod(global_batch, batch * chips // layout.sequence_parts // layout.pipeline)
                if not left and 0 < accumulation <= (MOST_MICRO_BATCHES if self.accumulates else 1):
                    chunks = self.job.virtual_stages if layout.pipeline > 1 else 1
                    job = replace(self.job, layout=layout, virtual_stages=chunks, ddp=False, accumulation=accumulation)
                    jobs.append(replace(job, batch=batch) if self.has_batch else job)
            try:
                blocks = sum(unit.is_block for unit in predictor.traced(jobs[0]).units) if jobs else 0
            except ImpossibleError:
                self._unsuited.add(split)
                return
            if jobs := [job for job in jobs if job.layout.pipeline * job.virtual_stages <= max(1, blocks)]:
                yield jobs


def _batches(global_batch: int) -> list[int]:
    """Divisors, each at least half as large again as the one before."""
    found = [1]
    for size in range(2, global_batch + 1):
        if not global_batch % size and 2 * size >= 3 * found[-1]:
            found.append(size)
    return found
