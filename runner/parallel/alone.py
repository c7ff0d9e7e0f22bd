"""One rank of a layout of any size, in one process, on torch's fake process group."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.layout import Layout
from runner.parallel.meshes import Meshes
from runner.parallel.sharding import shard
from runner.torch_private import collectives, needed_for
from runner.undo import UndoLog
from runner.workloads.instance import Instance
from runner.workloads.recipe import Recipe


def join_fake_group(ranks: int, undo: UndoLog, rank: int = 0) -> None:
    """Nothing is sent. The rank gets its own values back in place of the others', so they stay finite."""
    with needed_for("running one rank alone"):
        torch.distributed.init_process_group("fake", store=collectives.FakeStore(), rank=rank, world_size=ranks)
        undo.defer("the fake process group", torch.distributed.destroy_process_group)
        collectives.listen(_echo, undo)


@contextmanager
def traced_rank(recipe: Recipe, layout: Layout, rank: int = 0) -> Iterator[tuple[Instance, Meshes]]:
    """That rank's instance on fake CPU tensors, which take no memory. A dispatch mode sees all that its step does.

    The recipe must have been made for this layout and rank. Experts are taken to get equal numbers of tokens.
    """
    with UndoLog() as undo:
        join_fake_group(layout.ranks, undo, rank)
        meshes = Meshes(layout, "cpu")
        meshes.make_all()
        with needed_for("tracing a rank"):
            undo.enter(collectives.FakeTensorMode(allow_non_fake_inputs=True))
        instance = recipe.build("cpu", undo)
        shard(instance, meshes)
        yield instance, meshes


@torch.no_grad()
def _echo(name: str, outputs: list[Tensor], inputs: list[Tensor], group: torch.distributed.ProcessGroup) -> None:
    """Before torch 2.13, the fake back end leaves these outputs unwritten."""
    for output, given in zip(outputs, inputs, strict=True) if name in ("reduce_scatter", "all_to_all") else ():
        own = given.chunk(group.size())[group.rank()] if name == "reduce_scatter" else given
        output.copy_(own.view_as(output))
