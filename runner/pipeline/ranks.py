"""How the ranks of a distributed run find each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.pipeline.run import Part
from runner.results.result import Result
from runner.undo import UndoLog

if TYPE_CHECKING:
    from runner.devices.base import Device


@dataclass(frozen=True)
class Rendezvous:
    url: str

    @property
    def is_external(self) -> bool:
        """Whether a launcher started the ranks, each with a parent of its own and perhaps on another host."""
        return not self.url.startswith("file://")


def join(rendezvous: Rendezvous, part: Part, device: Device, undo: UndoLog) -> None:
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous(rendezvous.url, part.rank, part.ranks))
    # torchrun's store outlives a repeat.
    store = dist.PrefixStore(f"repeat-{part.repeat}", store)
    dist.init_process_group(device.distributed_backend, store=store, rank=part.rank, world_size=part.ranks)
    undo.defer("the process group", dist.destroy_process_group)


def gather(record: Result) -> list[Result]:
    """Every rank's record. Hosts need share no folder."""
    import torch.distributed as dist

    records: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(records, record)
    return records
