"""Which segments of a step are counted, and the live count of those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from runner.garbage import collections_paused
from runner.scripts.segments import Knowledge, Segment
from runner.torch_private import process, taps

if TYPE_CHECKING:
    from runner.flops.live import LiveCount
    from runner.flops.live_graphs import Shadows

# Counting costs the host some tens of microseconds an operator. So these are a few seconds, and 0.1% from then on.
FIRST_OPERATORS = 80_000
OPERATORS_A_SECOND = 20
LEAST_OPERATORS_A_STEP = 2000
MOST_PASSES_A_STEP = 8
FIRST_CHECK, CHECKS_GROW_BY = 32, 4
COMPILED_EARLIER = "code that was compiled before measuring began"


class Counting:
    def __init__(self, on_fault: Callable[[Exception], None], prepare: Callable[[], None]) -> None:
        """`prepare` is called before the first count."""
        self.on_fault, self._prepare = on_fault, [prepare]
        self.live: LiveCount | None = None
        self.shadows: Shadows | None = None
        self._parts: list[tuple[Segment, int]] = []
        self._may_be_untapped, self._entries = bool(process.compile_counts().compiles), 0
        self._passes: Counter[object] = Counter()
        self._may_count = self._checks = self._has_just_counted = False
        self._operators, self._began, self._next_check = 0, perf_counter(), FIRST_CHECK

    def begin_step(self, number: int, may_count: bool) -> None:
        """A job can change in ways that no argument shows, so ever rarer steps are counted whatever is known."""
        self._may_count, self._checks = may_count, may_count and number >= self._next_check
        while self._checks and number >= self._next_check:
            self._next_check *= CHECKS_GROW_BY

    def begin(self, segment: Segment, knowledge: Knowledge, device_kind: str) -> None:
        if not (self._may_count and self._is_wanted(segment, knowledge)):
            if self.live:
                self.live.stop()
            return
        knowledge.will_count(segment)
        live = self.live or self._open(device_kind)
        self._parts.append((segment, live.start()))
        if segment.calls:
            self._passes[segment.opener, segment.calls[0].shapes] += 1

    def _is_wanted(self, segment: Segment, knowledge: Knowledge) -> bool:
        if knowledge.is_unknown(segment.opener) or (self.live and not segment.calls):
            return True
        call = segment.calls[0] if segment.calls else None
        if call and self.live and self._passes.total() >= MOST_PASSES_A_STEP:
            return False
        if self._checks:
            return not call or not self._passes[call.head, call.shapes]
        if self._operators > FIRST_OPERATORS + OPERATORS_A_SECOND * (perf_counter() - self._began):
            return False
        is_doubted = segment.opener in knowledge.doubted and not self._has_just_counted
        return is_doubted or bool(call and knowledge.is_new_size(call))

    @collections_paused()
    def _open(self, device_kind: str) -> LiveCount:
        from runner.flops.live import LiveCount
        from runner.flops.live_graphs import Shadows

        while self._prepare:
            self._prepare.pop()()
        live = self.live = LiveCount(device_kind, self.on_fault)
        self._entries = taps.REGION.entries
        live.open()
        self.shadows = Shadows(live)
        return live

    def end_step(self) -> bool:
        """Whether anything was counted. Each counted segment then has its count."""
        live, parts = self.live, self._parts
        self._has_just_counted = live is not None
        if not live:
            return False
        if (
            self._may_be_untapped
            and taps.REGION.entries > self._entries
            and not (self.shadows and self.shadows.has_run)
        ):
            live.parts[0][0].add_uncounted(COMPILED_EARLIER, [])
        self._forget()
        counts = live.close()
        for segment, place in parts:
            segment.count = counts[place]
        calls = sum(operator.calls for count in counts for operator in count.by_operator.values())
        self._operators += max(calls, LEAST_OPERATORS_A_STEP)
        return True

    def abandon(self) -> None:
        """Count no more of this step, and keep none of it."""
        live, self._may_count = self.live, False
        self._forget()
        if live:
            live.undo.unwind()

    def _forget(self) -> None:
        self.live, self.shadows, self._parts, self._passes = None, None, [], Counter()
