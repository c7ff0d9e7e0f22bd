"""The memory of one chip through a step, and whether a chip has room for it."""

from collections import Counter

from runner.predict.job import Job
from runner.predict.segments import Held, Usage
from runner.predict.sharded import FP32
from runner.predict.stages import Stage
from runner.predict.traced import Traced
from runner.results.presets import Preset
from runner.results.records import MemoryPicture

MIB, GIB = 2**20, 2**30
BLAS_WORKSPACE = {"cuda": 33 * MIB}
"""For each thread that multiplies: the caller's, and autograd's."""
RUNTIME_BYTES = {"cuda": GIB, "npu": 4 * GIB}
"""What the driver and the libraries' code take."""
COLLECTIVES_BYTES = 2 * GIB
SLACK = 0.07
"""Of the peak: blocks that the allocator has split and cannot give back, and the prediction's own error."""
FUSED_SLACK = {"cuda": 0.1}
"""More, since rewrites and device graphs are chosen as the step runs. Such a peak was predicted up to 9% too low."""


class Footprint:
    def __init__(self, traced: Traced, job: Job, preset: Preset, *, is_replayed: bool = False) -> None:
        """A block that `is_replayed` as a device graph gives its activations' memory only to its gradients."""
        self._traced, self._job, self._is_replayed = traced, job, is_replayed
        self._workspace = BLAS_WORKSPACE.get(preset.kind, 0) * traced.needs_gradients
        self._slack = SLACK + FUSED_SLACK.get(preset.kind, 0) * job.fused
        self._runtime = RUNTIME_BYTES.get(preset.kind, 0) + COLLECTIVES_BYTES * (job.layout.ranks > 1)
        self.picture, self.peak, self._largest = MemoryPicture(), 0, traced.largest_bytes

    @property
    def needed(self) -> int:
        """The size of a chip on which the step is sure to find room. One small tensor can pin a large free block."""
        return round(self.peak * (1 + self._slack)) + self._largest + self._runtime

    @property
    def needed_by_state(self) -> int:
        """With no batch at all."""
        state = sum(self.picture.parts.get(name, 0) for name in ("weights", "optimizer", "communication"))
        return round(state * (1 + SLACK)) + self._runtime

    def add(self, stage: Stage, micro_batches: int) -> None:
        self._largest = max(
            self._largest, *(max(unit.gathered, unit.reduced) for unit in stage.counted if unit.gathered), 0
        )
        held = Counter(self._traced.held)
        held.update(weights=stage.total("weights"), optimizer=stage.total("optimizer"), other=self._workspace)
        # Each micro-batch after the first finds the gradients of the earlier ones.
        self._walk(stage, held.copy(), is_later=micro_batches > 1 or self._job.ddp)
        if self._traced.adds_optimizer:
            widened = sum(FP32 * sum(unit.copied) * count for unit, count in stage.counted.items())
            self._see(held, "optimizer", Held(gradients=stage.total("gradients") + widened))

    def _see(self, held: Counter[str], phase: str, more: Held, buffers: int = 0) -> None:
        if (total := held.total() + sum(more) + buffers) > self.peak:
            parts = held.copy()
            parts.update(more._asdict(), communication=buffers)
            # A segment may free more of one part than it was given, as its inputs' gradients.
            if (owed := sum(size for size in parts.values() if size < 0)) < 0:
                parts[max(Held._fields, key=parts.__getitem__)] += owed
            self.picture, self.peak = MemoryPicture(dict((+parts).most_common()), phase=phase), total

    def _walk(self, stage: Stage, held: Counter[str], *, is_later: bool) -> None:
        """FSDP2's buffers are as torch 2.11 keeps them: one gather ahead, and one scatter behind."""
        keeps, root = self._job.keeps_gathered, stage.root
        scatters = not (keeps and is_later) and not self._job.ddp
        if is_later:
            held["gradients"] += stage.total("gradients") if scatters else self._unreduced(stage)
        kept = sum(sum(turn.segment.later.kept) for turn in stage.turns if turn.segment.phase == "forward")
        held["activations"] += round(max(0, kept) * (stage.in_flight - 1))
        whole = stage.total("gathered") if keeps else root.gathered
        ahead = behind = 0
        upcoming = [turn.unit for turn in stage.turns if turn.unit and turn.opens][::-1]
        was_forward = True
        for segment, unit, opens, closes in stage.turns:
            is_forward, own = segment.phase == "forward", 0 if keeps or not unit else unit.gathered
            if was_forward and not is_forward:
                ahead = upcoming[-1].gathered if upcoming and not keeps else 0
            was_forward = is_forward
            if unit and opens:
                upcoming.pop()
                self._see(held, segment.phase, Held(), whole + behind + own + max(own, ahead))
                ahead = own if is_forward else upcoming[-1].gathered if upcoming and not keeps else 0
            makes_gradients = not is_later or (scatters and (unit or root).made > 0)
            usage = segment.first if makes_gradients else segment.later
            if self._is_replayed and unit and not is_forward:
                usage = Usage(
                    *(each._replace(activations=min(0, max(each.activations, -each.gradients))) for each in usage)
                )
            self._see(held, segment.phase, usage.peak, whole + own + ahead + behind)
            held.update(usage.kept._asdict())
            if unit and closes and not is_forward and scatters and unit.made:
                if not upcoming:  # The first unit's input has no gradient, so the root is reduced before it.
                    self._see(held, segment.phase, Held(gradients=root.gradients), own + root.reduced)
                self._see(held, segment.phase, Held(gradients=unit.gradients), whole + ahead + (behind := unit.reduced))
                held["gradients"] -= unit.made + (unit.unmanaged if is_later else unit.unmanaged - unit.gradients)
        if scatters and root.made:
            self._see(held, "backward", Held(gradients=root.gradients), root.reduced)

    def _unreduced(self, stage: Stage) -> int:
        return stage.total("gradients") if self._job.ddp else stage.total("reduced") + stage.total("unmanaged")
