"""Applies the `distributed` settings to the cases."""

from functools import partial

from runner.errors import ImpossibleError
from runner.layout import Layout
from runner.parallel.alone import join_fake_group
from runner.parallel.meshes import Meshes
from runner.parallel.sharding import replicate, shard
from runner.parallel.structure import structure_of
from runner.pipeline import Run, UndoLog
from runner.workloads.instance import Instance


def apply_layout(run: Run, layout: Layout) -> None:
    for case in run.cases if layout.is_split else ():
        with case.open("meta", "reference") as instance:
            try:
                structure_of(instance, layout)
            except ImpossibleError as error:
                raise ImpossibleError(f"{case.name}: {error}") from error
    if layout.one_rank:
        with run.importing("the fake process group"):
            join_fake_group(layout.ranks, run.undo)
    meshes = Meshes(layout, run.device.torch_device)
    is_ddp = run.settings.distributed.strategy == "ddp" and not layout.is_split
    run.dimension_of = meshes.dimension_of
    for case in run.cases:
        case.record.layout = layout
        case.add_transform("shard", partial(_spread, None if is_ddp else meshes))


def _spread(meshes: Meshes | None, instance: Instance, undo: UndoLog) -> None:
    return shard(instance, meshes) if meshes else replicate(instance)
