"""What a stage sees of the run."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from runner.errors import InputError, RunError, describe, is_out_of_memory
from runner.pipeline.case import Case
from runner.pipeline.settings import Settings
from runner.results import provenance
from runner.undo import UndoLog

if TYPE_CHECKING:
    from runner.devices.base import Device
    from runner.pipeline.plan import Plan
    from runner.results.presets import Preset
    from runner.results.result import DeviceInfo

SIZE_ASKED = re.compile(r"[Tt]ried to allocate ([\d.]+ \w+)")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """One worker's place in a run."""

    repeat: int = 0
    shard: int = 0
    shards: int = 1
    rank: int = 0
    ranks: int = 1


@dataclass
class Run:
    settings: Settings
    device: Device
    folder: Path
    undo: UndoLog = field(default_factory=UndoLog)
    chip: Preset | None = None
    """The preset of the chip that is present, if there is one."""
    part: Part = field(default_factory=Part)
    cases: list[Case] = field(default_factory=list)
    sweep_folder: Path | None = None
    """For what the points of a sweep share, such as the measured ceiling."""
    exported: dict[str, str] = field(default_factory=dict)
    """The environment as the user had it, before any stage set a variable."""
    code_keys: dict[str, str] = field(default_factory=dict)
    """Whatever changes generated code unseen by torch, such as a custom op's source. Compile caches are keyed on it."""
    importing: Callable[[str], AbstractContextManager[object]] = nullcontext
    """`with run.importing(name): import ...`. What changes inside is recorded as an import's doing, not as a leak."""
    progress: Callable[[str], None] = log.debug
    """Says what the stage is doing now."""
    sources: dict[str, str | None] = field(default_factory=dict)
    """By path, the digest of each of the user's files as it was when first read."""
    recorded_on: DeviceInfo | None = None
    """Where the times were taken, if not on `device`. The workload that sets it also sets `chip`."""
    dimension_of: Callable[[str], str] | None = None
    """In a distributed run, the layout's dimension for the name of a process group."""
    plan: Plan | None = None
    """For a stage that hands some of its work to other processes."""
    pass_turn: Callable[[str, float], str | None] | None = None
    """Where the points of a sweep take turns: `Seat.pass_turn`, in the command's process."""

    def record_source(self, file: Path | str) -> None:
        """Call it on reading a local file that decides what is measured. An imported module needs no call."""
        path = Path(file).expanduser().resolve()
        self.sources.setdefault(str(path), provenance.digest(path))

    def record_imported_sources(self) -> None:
        self.sources = provenance.user_sources() | self.sources

    def add_cases(self, cases: Iterable[Case]) -> None:
        """Take this worker's share of the cases."""
        for position, case in enumerate(cases):
            if position % self.part.shards == self.part.shard:
                case.undo = self.undo
                self.cases.append(case)

    def for_each_case(self, work: Callable[[Case], None], *, bound_only_too: bool = False) -> None:
        """Work on each case that is still in play. One that raises is marked, and the rest go on."""
        cases = [case for case in self.cases if case.status == "ok" and (bound_only_too or case.role != "bound_only")]
        for position, case in enumerate(cases, 1):
            self.progress(f"{case.name} ({position}/{len(cases)})" if len(cases) > 1 else case.name)
            try:
                work(case)
            except InputError:
                raise
            except Exception as error:
                log.debug("Case %s failed", case.name, exc_info=True)
                case.fail(self._explain(error, case))
                # The other ranks would wait for this one for ever.
                if self.part.ranks > 1:
                    raise
            self.device.empty_cache()
        if cases and all(case.status == "failed" for case in cases):
            raise RunError(f"{cases[0].name}: {cases[0].reason}")

    def _explain(self, error: Exception, case: Case) -> str:
        if isinstance(error, RunError) or not is_out_of_memory(error):
            return describe(error)
        state = case.recipe.size and case.recipe.size.state_bytes
        estimate = f" Weights, gradients and optimizer state take {state / 2**30:,.1f} GiB." if state else ""
        asked = "".join(f" It failed to allocate {size}." for size in SIZE_ASKED.findall(str(error))[:1])
        return (
            f"Out of memory on the {self.device.name}.{asked}{estimate} "
            "Use smaller inputs or, for a model, workload.checkpointing=true."
        )

    def agree(self, stop: bool) -> bool:
        """Whether any rank wants to stop. A loop over steps must end through this, so that all ranks take as many."""
        if self.part.ranks == 1:
            return stop
        import torch

        votes = torch.tensor([int(stop)], dtype=torch.int32, device=self.device.torch_device)
        torch.distributed.all_reduce(votes)
        return bool(votes.item())

    def alone_on_device(self) -> AbstractContextManager[object]:
        """Hold this while timing: no other run on this host times on the device meanwhile."""
        from runner.devices.lock import timing_lock

        # Ranks time together, and on a CPU they share the device.
        shares_with_rank_zero = self.part.rank > 0 and not self.device.is_accelerator
        return nullcontext() if shares_with_rank_zero else timing_lock(self.device.identity, self.progress)
