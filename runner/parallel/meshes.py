"""A layout's process groups."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from runner.layout import Layout


@dataclass(frozen=True)
class Axis:
    """A group as plain values, which Dynamo can trace through."""

    group: str
    size: int
    index: int


class Axes:
    """The groups of rank 0 with no process group behind them, each named after its dimension. They serve on meta."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.tensor, self.context, self.expert = (
            Axis(name, getattr(layout, name), 0) for name in ("tensor", "context", "expert")
        )


class Meshes:
    """Of the default process group. Keep one for a run: compiled code names its groups, and each takes buffers.

    Every rank must ask for the same meshes in the same order.
    """

    def __init__(self, layout: Layout, device: str) -> None:
        self.layout, self._kind = layout, torch.device(device).type
        self.dimensions: dict[str, str] = {}
        """The dimension of each group that was made, by the group's name."""

    @cached_property
    def whole(self) -> DeviceMesh:
        """For FSDP2 on weights that nothing else splits."""
        return self._sharded(self._beside("", 1))

    @cached_property
    def blocks(self) -> DeviceMesh:
        return self._sharded(self._with_tensor) if self.layout.tensor > 1 else self.whole

    @cached_property
    def experts(self) -> DeviceMesh:
        return self._sharded(self._with_expert) if self.layout.expert > 1 else self.whole

    @property
    def tensor_group(self) -> torch.distributed.ProcessGroup:
        return self._with_tensor.get_group("tensor")

    @property
    def tensor(self) -> Axis:
        return _axis(self._with_tensor, "tensor")

    @property
    def expert(self) -> Axis:
        return _axis(self._with_expert, "expert")

    @cached_property
    def context(self) -> Axis:
        layout = self.layout
        sizes = {"batches": layout.ranks // layout.sequence_parts, "context": layout.context, "rest": layout.tensor}
        return _axis(self._mesh(sizes), "context")

    def make_all(self) -> None:
        """Now, and not on first use."""
        _ = self.whole, self.blocks, self.experts, self.layout.context > 1 and self.context

    def dimension_of(self, group: str) -> str:
        return self.dimensions.get(group, "replicas" if self.layout.state_shards == 1 else "all")

    @cached_property
    def _with_tensor(self) -> DeviceMesh:
        return self._beside("tensor", self.layout.tensor)

    @cached_property
    def _with_expert(self) -> DeviceMesh:
        return self._beside("expert", self.layout.expert)

    def _beside(self, name: str, size: int) -> DeviceMesh:
        sizes = {"replicas": self.layout.replicas, "shards": self.layout.state_shards // size}
        return self._mesh(sizes | ({name: size} if name else {}))

    def _sharded(self, mesh: DeviceMesh) -> DeviceMesh:
        return mesh["replicas", "shards"] if self.layout.replicas > 1 else mesh["shards"]

    def _mesh(self, sizes: dict[str, int]) -> DeviceMesh:
        # Else one that spans all ranks would be the default group, and wait behind FSDP2's collectives there.
        own = {name: str(torch.distributed.get_backend()) for name in sizes if name in ("context", "tensor", "expert")}
        options: dict[str, Any] = {"backend_override": own} if own else {}
        mesh = init_device_mesh(self._kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes), **options)
        self.dimensions |= {mesh.get_group(name).group_name: name for name in sizes}
        return mesh


def _axis(mesh: DeviceMesh, name: str) -> Axis:
    group = mesh.get_group(name)
    return Axis(str(group.group_name), group.size(), mesh.get_local_rank(name))
