"""A case: something to count and time, kept as a recipe that holds no tensors."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from runner.pipeline.stage import Facts
from runner.results.records import Check, StepRecord
from runner.undo import UndoLog
from runner.workloads.recipe import Recipe

if TYPE_CHECKING:
    from runner.workloads.instance import Instance

Role = Literal["measured", "stand_in", "bound_only"]
Phase = Literal["swap", "quantise", "shard", "compile"]
Form = Literal["reference", "uncompiled", "candidate"]

PHASES_OF_FORM: dict[Form, tuple[Phase, ...]] = {
    "reference": (),
    "uncompiled": ("swap", "quantise"),
    "candidate": ("swap", "quantise", "shard", "compile"),
}

Transform = Callable[["Instance", UndoLog], None]
"""Changes an instance in place. The log closes with the form, and must give the module back as it was built."""


@runtime_checkable
class Verifiable(Protocol):
    """A recipe that can tell a right candidate from a wrong one."""

    def verify(self, reference: Instance, candidate: Instance) -> Check:
        """Raises `RunError` on a wrong one."""


@dataclass(frozen=True)
class Needs:
    """What a workload asks of the stages for a case, where their settings leave it open. The defaults suit a model."""

    mode: str = "operator"
    metrics: Sequence[str] = ("latency", "tflops", "gbps", "mfu", "tokens_per_second", "peak_memory")
    profile: bool = True
    short_budget: bool = False
    """Time it in a burst, as one of hundreds."""
    fused_layers: bool = True
    """Whether to look for layers that fused kernels can replace."""


@dataclass
class Case:
    name: str
    recipe: Recipe
    role: Role = "measured"
    status: Literal["ok", "failed", "skipped"] = "ok"
    reason: str | None = None
    needs: Needs = Needs()
    record: StepRecord = field(default_factory=StepRecord)
    facts: Facts = field(default_factory=dict)
    """For a user's stage: each key becomes a field of the case in result.json."""
    transforms: list[tuple[Phase, Transform]] = field(default_factory=list)
    undo: UndoLog = field(default_factory=UndoLog)
    has_decoder: bool = False
    """Whether the candidate brings a KV cache of its own."""

    @property
    def checks_itself(self) -> bool:
        """Whether the benchmark checks it through its recipe, so that no other stage has to."""
        return isinstance(self.recipe, Verifiable)

    def add_transform(self, phase: Phase, transform: Transform) -> None:
        self.transforms.append((phase, transform))

    def skip(self, reason: str) -> None:
        self.status, self.reason = "skipped", reason

    def fail(self, reason: str) -> None:
        self.status, self.reason = "failed", reason

    def for_one_device(self) -> Case:
        """The case as a check opens it: unsharded, and only an excerpt of a model that no rank may hold whole."""
        unsharded = [each for each in self.transforms if each[0] != "shard"]
        return replace(self, recipe=self.recipe.for_one_device(), transforms=unsharded)

    @contextmanager
    def open(self, device: str, form: Form) -> Iterator[Instance]:
        """Build the case afresh on a torch device. Its tensors are let go on the way out."""
        with self.undo.scope() as undo:
            is_unfilled = self.recipe.is_never_whole and device != "meta"
            build = self.recipe.build_without_cache if self.has_decoder and form == "candidate" else self.recipe.build
            reference = (self.recipe.build_unfilled if is_unfilled else build)(device, undo)
            undo.defer("an open case", lambda: _release(reference))
            with self.transformed(reference, form, shard=is_unfilled) as instance:
                yield instance

    @contextmanager
    def transformed(self, reference: Instance, form: Form, *, shard: bool = False) -> Iterator[Instance]:
        """Another form of an open reference, on the same weights and inputs. The reference is itself again after."""
        instance = reference.twin()
        with self.undo.scope() as undo:
            undo.defer("an open form", instance.release)
            for wanted in dict.fromkeys((*PHASES_OF_FORM[form], *["shard"] * shard)):
                for phase, transform in self.transforms:
                    if phase == wanted:
                        transform(instance, undo)
            yield instance


def _release(instance: Instance) -> None:
    # Hooks and compiled layers tie a model into cycles. A bare function has none, and a collection is slow.
    holds_weights = instance.device != "meta" and bool(instance.parameters())
    instance.release()
    if holds_weights:
        gc.collect()
