"""Records which swaps ran in a case's candidate: the form that is timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from runner.errors import RunError
from runner.pipeline import Case, Facts, UndoLog
from runner.workloads.instance import Instance

USER = "user"


@dataclass
class _Expected:
    record: Facts
    count: Callable[[], int]


class Witness:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._expected: dict[tuple[str, str], _Expected] = {}
        self.reached_in_eager: set[str] = set()
        case.facts |= {"swaps": [], "not_swapped": []}

    def expect(self, target: str, op: str, by: str, count: Callable[[], int]) -> None:
        """`count` grows when the swap runs, or is traced into a graph. `ran` is null until the candidate steps."""
        if (target, op) not in self._expected:
            record = {"target": target, "op": op, "by": by, "ran": None}
            self._expected[target, op] = _Expected(record, count)
            self._case.facts["swaps"].append(record)

    def pass_over(self, target: str, by: str, reason: str) -> None:
        record = {"target": target, "by": by, "reason": reason}
        if record not in self._case.facts["not_swapped"]:
            self._case.facts["not_swapped"].append(record)

    def watch(self, instance: Instance, undo: UndoLog) -> None:
        instance.around_step.insert(0, self._step)

    @contextmanager
    def _step(self) -> Iterator[None]:
        # Once is proof: later steps reuse the traced code, or replay a captured graph.
        before = {key: each.count() for key, each in self._expected.items() if not each.record["ran"]}
        yield
        for key, expected in self._expected.items():
            record = expected.record
            record["ran"] = record["ran"] or expected.count() > before.get(key, 0)
            # A saved artifact is loaded without tracing. It is one whole graph, keyed on the swaps, so it holds
            # every call that the eager step makes.
            is_whole = self._case.facts.get("compile", {}).get("strategy") == "aot"
            record["ran"] = record["ran"] or (is_whole and record["target"] in self.reached_in_eager)
            if record["by"] == USER and not record["ran"]:
                raise RunError(
                    f"The swap of {record['target']} for {record['op']} did not run in the step. The model must call "
                    "the target by that name: a function that it took with `from ... import` is swapped in the "
                    "importing module."
                )
