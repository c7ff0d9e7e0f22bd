"""The settings of a run that belong to no one stage."""

from dataclasses import dataclass, field
from math import lcm

from runner.dtypes import DType
from runner.errors import ImpossibleError, InputError, require_choice, require_range
from runner.layout import SIZES, Layout
from runner.results.presets import Preset


@dataclass
class Distributed:
    strategy: str = "none"
    """none, ddp or fsdp2."""
    ranks: int = 1
    """Processes to start on this host, one a device. Under torchrun its world size counts instead."""
    replicas: int = 1
    """Copies of the model, each sharded over its own ranks: hybrid sharding."""
    context: int = 1
    """Ranks that divide each sequence, and in attention its heads."""
    tensor: int = 1
    """Ranks that divide each layer's matrices, and between those the sequence."""
    expert: int = 1
    """Ranks that divide the experts."""
    pipeline: int = 1
    """Stages of a pipeline. Only a prediction can have more than one."""
    one_rank: bool = False
    """Run only rank 0 of `ranks`, on one device and with no communication."""

    def __post_init__(self) -> None:
        require_choice("distributed.strategy", self.strategy, ("none", "ddp", "fsdp2"))
        for name in ("ranks", *SIZES, "pipeline"):
            require_range(f"distributed.{name}", getattr(self, name), 1, 1024)
        if self.strategy == "none" and any(getattr(self, name) > 1 for name in (*SIZES, "pipeline")):
            self.strategy = "fsdp2"
        if self.strategy == "ddp" and self.replicas > 1:
            raise InputError(
                "distributed.replicas is for distributed.strategy=fsdp2. Under ddp each rank is a replica."
            )
        if self.one_rank and self.ranks == 1:
            raise InputError("distributed.one_rank needs distributed.ranks=N, the number of ranks in the whole job.")
        if self.ranks > 1 and self.strategy == "none":
            raise InputError("distributed.ranks needs distributed.strategy=ddp or distributed.strategy=fsdp2.")
        if self.ranks > 1:
            self.layout(self.ranks).require()

    def require_runnable(self) -> None:
        if self.pipeline > 1:
            raise ImpossibleError(
                f"distributed.pipeline={self.pipeline} cannot be run: there is no pipeline schedule. Split the model "
                "with distributed.strategy=fsdp2 and distributed.tensor, or only predict it, with predict.chips=N."
            )

    @property
    def needs_peers(self) -> bool:
        return self.strategy != "none" and not self.one_rank

    def layout(self, ranks: int) -> Layout:
        """Under ddp there are as many replicas as the other sizes leave room for."""
        unit = self.pipeline * lcm(self.context * self.tensor, self.expert)
        replicas = self.replicas if self.strategy != "ddp" else 1 if ranks % unit else ranks // unit
        return Layout(ranks, replicas, self.context, self.tensor, self.expert, self.one_rank, self.pipeline)


@dataclass
class Settings:
    device: str = "auto"
    dtype: DType = field(default_factory=DType)
    soc: Preset | None = None
    """The preset asked for. None is `soc=auto`: the chip that is present."""
    presets: list[Preset] = field(default_factory=list)
    """Every preset that the chip present may match, the user's first."""
    seed: int = 0
    distributed: Distributed = field(default_factory=Distributed)

    def require_dtype_on(self, preset: Preset | None) -> None:
        if preset and preset.dtypes and self.dtype.math not in preset.dtypes:
            raise ImpossibleError(
                f"The {preset.name} has no {self.dtype.math}. It computes in {', '.join(preset.dtypes)}."
            )
