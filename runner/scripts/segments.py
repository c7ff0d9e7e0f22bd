"""A step is cut into segments at each first model call and each end of a backward pass.

Counting slows the job, so only a few segments of each kind are counted. They stand for the others of their kind, and
one micro-batch can stand for all those that are accumulated.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import add

from runner.results.records import Count
from runner.scripts.calls import Call, read_values, size_terms
from runner.scripts.fits import Estimate, Fit, Terms

MOST_KINDS = 256
COUNTS_KEPT = 4
GOOD_WITHIN = 0.003
POINTS_FOR_A_POOR_FIT = 16


@dataclass(slots=True)
class Segment:
    opener: Hashable
    """The head of its first call, or else what came before it: step or backward."""
    calls: list[Call] = field(default_factory=list)
    closer: str = ""
    nodes: int = 0
    """Autograd nodes made. They show work that no argument does, such as a layer that is dropped or unfrozen."""
    count: Count | None = None


@dataclass(slots=True)
class Piece:
    """A segment whose values have been read."""

    kind: "Kind | None"
    terms: Terms
    counted: int | None

    def estimate(self) -> Estimate | None:
        if self.counted is not None:
            return Estimate(self.counted, 0, True)
        return self.kind.fit.estimate(self.terms) if self.kind else None


@dataclass(eq=False)
class Kind:
    opener: Hashable
    operators: int = 0
    fit: Fit = field(default_factory=Fit)
    counts: deque[Count] = field(default_factory=lambda: deque(maxlen=COUNTS_KEPT))


class Knowledge:
    """What the counted segments have taught, and which others are worth counting."""

    def __init__(self) -> None:
        self.kinds: dict[Hashable, Kind] = {}
        self.doubted: set[Hashable] = set()
        """Openers of segments that could not be estimated well."""
        self._sizes: dict[Hashable, Fit] = {}
        self._openers: set[Hashable] = set()
        self._last_counted_size: object = None

    def is_unknown(self, opener: Hashable) -> bool:
        return opener not in self._openers and len(self._openers) < MOST_KINDS

    def is_new_size(self, call: Call) -> bool:
        """It is known at once, so that a batch that comes only once can be counted."""
        if (call.head, call.shapes) == self._last_counted_size:
            return False
        sizes, terms = self._sizes.get(call.head), size_terms(call.shapes)
        if sizes is None or any(terms == known for known, _ in sizes.points):
            return False
        estimate = sizes.estimate(terms)
        return estimate is None or not estimate.is_checked

    def will_count(self, segment: Segment) -> None:
        self.doubted.discard(segment.opener)
        if len(self._openers) < MOST_KINDS:
            self._openers.add(segment.opener)
        if segment.calls and segment.opener in self._openers:
            self._sizes.setdefault(segment.opener, Fit()).add(size_terms(segment.calls[0].shapes), 0)
            self._last_counted_size = segment.opener, segment.calls[0].shapes

    def read(self, segment: Segment) -> tuple[Piece, int, int]:
        """With its tokens, and how many of those are padding. A segment that was counted is learnt from."""
        by_head: dict[Hashable, Terms] = {}
        tokens = padding = 0
        for call in segment.calls:
            sums, padded = read_values(call) if call.values or call.window else ([], 0)
            terms = (*size_terms(call.shapes), *sums)
            by_head[call.head] = tuple(map(add, terms, by_head[call.head])) if call.head in by_head else terms
            # Two models that take one batch, as a teacher and its student do, do not double its tokens.
            if call.tokens and (not tokens or call.head == segment.opener):
                tokens, padding = tokens + call.tokens[0] * call.tokens[1], padding + padded
        if segment.calls:
            first, nodes = by_head[segment.opener], segment.nodes
            terms = (nodes, *(nodes * term for term in first[1:3]), *(t for each in by_head.values() for t in each))
        else:
            terms = (1, segment.nodes)
        key = (segment.opener, segment.closer, len(terms), *by_head)
        if (kind := self.kinds.get(key)) is None and len(self.kinds) < MOST_KINDS:
            kind = self.kinds[key] = Kind(segment.opener)
        if kind and segment.count:
            kind.fit.add(terms, segment.count.model)
            kind.counts.append(segment.count)
            kind.operators = sum(operator.calls for operator in segment.count.by_operator.values())
        return Piece(kind, terms, segment.count.model if segment.count else None), tokens, padding

    def review(self, piece: Piece) -> None:
        if not piece.kind:
            return
        estimate = piece.kind.fit.estimate(piece.terms)
        if (
            estimate is None
            or not estimate.is_checked
            or (estimate.error > GOOD_WITHIN * estimate.flops and len(piece.kind.fit.points) < POINTS_FOR_A_POOR_FIT)
        ):
            self.doubted.add(piece.kind.opener)
