"""What a rank sends, by collective and by dimension of the layout."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from runner.profiles.collectives import bus_bytes
from runner.profiles.events import Kernel, Transfer
from runner.profiles.kinds import kind_of
from runner.profiles.split import own_seconds
from runner.results.records import Collective
from runner.torch_private import collectives, optional
from runner.undo import UndoLog

Call = tuple[str, Transfer]
"""A dimension, and what was sent along it."""


@contextmanager
def calls_made(dimension_of: Callable[[str], str]) -> Iterator[list[Call]]:
    """In the order of their launches. `dimension_of` takes the name of a process group."""
    calls: list[Call] = []

    def note(name: str, outputs: list[Tensor], inputs: list[Tensor], group: ProcessGroup) -> None:
        moved = sum(each.nbytes for each in (outputs if name == "all_gather" else inputs))
        calls.append((dimension_of(group.group_name), Transfer(name, moved, group.size())))

    with UndoLog() as undo:
        with optional("communication by dimension"):
            collectives.listen(note, undo)
        yield calls


def by_dimension(calls: Sequence[Call], kernels: Sequence[Kernel]) -> list[Collective]:
    """Kernels are paired with calls by the order of their launches. Where their numbers differ, no time is given."""
    # The host's own part of a call, such as its wait, has no transfer.
    kernels = [each for each in kernels if each.transfer or kind_of(each) != "communication"]
    starts, ends = np.array([(each.start, each.start + each.seconds) for each in kernels]).reshape(-1, 2).T
    exposed = own_seconds(starts, ends, np.array([not each.transfer for each in kernels], bool)).tolist()
    timed = [pair for pair in zip(kernels, exposed, strict=True) if pair[0].transfer]
    timed.sort(key=lambda pair: pair[0].launched)
    positions = defaultdict(list)
    for position, (dimension, transfer) in enumerate(calls):
        positions[dimension, transfer.collective].append(position)
    found = []
    for (dimension, name), own in positions.items():
        transfers = [calls[position][1] for position in own]
        moved = sum(transfer.bytes or 0 for transfer in transfers)
        found.append(each := Collective(name, len(own), None, None, moved, dimension=dimension))
        if len(timed) == len(calls) and (seconds := sum(timed[position][0].seconds for position in own)):
            each.seconds, each.exposed_seconds = seconds, sum(timed[position][1] for position in own)
            each.bytes_per_second = moved / seconds
            each.bus_bytes_per_second = sum(bus_bytes(transfer) or 0 for transfer in transfers) / seconds
    return sorted(found, key=lambda each: (-(each.exposed_seconds or 0), -(each.bytes or 0)))
