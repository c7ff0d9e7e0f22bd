"""Searches layout, micro-batch, accumulation and checkpointing for the fastest step that fits."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from operator import ge
from typing import Any, NamedTuple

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
MOST_STEPS_BETWEEN = 8
LEAST_GAIN = 1.03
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


class Tried(NamedTuple):
    """The least times that a split's kernels alone take."""

    floor: float
    floor_of_too_large: float
    """Among its jobs that do not fit."""


class Ranking:
    def __init__(self, most: int) -> None:
        self._most, self._found = most, dict[Layout, Option]()
        self.last_seconds = inf
        """Of the last option that is listed, once the list is full."""

    def to_beat(self, job: Job) -> float:
        rival = self._found.get(replace(job.layout, replicas=1))
        return min(self.last_seconds, rival.seconds if rival else inf)

    def offer(self, option: Option) -> bool:
        if is_better := option.seconds < self.to_beat(option.job):
            self._found[replace(option.job.layout, replicas=1)] = option
            self.last_seconds = self.best()[-1].seconds if len(self._found) >= self._most else inf
        return is_better

    def best(self) -> list[Option]:
        return sorted(self._found.values(), key=lambda each: each.seconds)[: self._most]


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
        ranking, tried = Ranking(most), dict[Split, Tried]()
        for checkpointing, predictor in self.predictors.items():
            with predictor:
                for split in self._splits(chips):
                    # More splitting adds to the work. So does recomputing, which helps only a job that is too large.
                    least = max((each.floor for less, each in tried.items() if all(map(ge, split, less))), default=0)
                    too_large = tried[split].floor_of_too_large if split in tried else 0
                    if least <= MARGIN * ranking.last_seconds and too_large < ranking.last_seconds:
                        tried[split] = self._try(
                            checkpointing, self._by_batch(predictor, chips, global_batch, split), ranking
                        )
        return ranking.best()

    def _try(self, checkpointing: Any, by_batch: Iterator[list[Job]], ranking: Ranking) -> Tried:
        """Raises the batch while that gains something."""
        predictor, floors, too_large, before = self.predictors[checkpointing], list[float](), inf, inf
        for jobs in by_batch:
            fastest, is_ranked = inf, False
            for job in sorted(jobs, key=predictor.least_seconds):
                floors.append(floor := predictor.least_seconds(job))
                if fastest < inf and floor >= ranking.to_beat(job):
                    continue
                if self._fits(predictor, job):
                    option = Option(job, checkpointing, predictor.predict(job))
                    fastest, is_ranked = min(fastest, option.seconds), ranking.offer(option) or is_ranked
                else:
                    too_large = min(too_large, floor)
            if not (is_ranked or LEAST_GAIN * fastest < before):
                break
            before = fastest
        return Tried(min(floors, default=0.0), too_large)

    def fewest_chips(self, chips: int, global_batch: int) -> int | None:
        """In whole hosts, beyond the first. The global batch grows with the chips."""
        *_, predictor = self.predictors.values()

        def is_enough(count: int) -> bool:
            batch = count * -(-global_batch // chips)
            smallest = (next(self._by_batch(predictor, count, batch, split), []) for split in self._splits(count))
            return any(self._fits(predictor, job) for jobs in smallest for job in jobs)

        with predictor:
            doubled = next(filter(is_enough, (chips << power for power in range(1, MOST_DOUBLINGS))), None)
            if doubled is None:
                return None
            step = self._host_chips * max(1, doubled // self._host_chips // MOST_STEPS_BETWEEN)
            return next(filter(is_enough, range((doubled // 2 // step + 1) * step, doubled, step)), doubled)

    @property
    def _host_chips(self) -> int:
        host = self.preset.links.get("host")
        return round(host.chips.value) if host and host.chips else USUAL_HOST_CHIPS

    def _fits(self, predictor: Predictor, job: Job) -> bool:
        self.has_tried = True
        return predictor.memory(job).needed <= (self.preset.room or inf)

    def _sizes(self, name: str, chips: int, most: float) -> list[int]:
        if name in self.fixed:
            return [getattr(self.job.layout, name)]
        return [size for size in range(1, int(min(chips, max(1, most))) + 1) if not chips % size]

    def _splits(self, chips: int) -> Iterator[Split]:
        splits = product(
            self._sizes("tensor", chips, self._host_chips),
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
