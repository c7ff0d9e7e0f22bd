"""How a step would be run. Importing it does not import torch."""

from dataclasses import dataclass, field

from runner.layout import Layout


@dataclass(frozen=True)
class Job:
    layout: Layout = field(default_factory=Layout)
    compiled: bool = False
    fused: bool = False
    """With the kernels of `custom_ops=fused`."""
    graphed: bool = False
    """Replayed as one device graph, so that the host launches nothing."""
    replays_blocks: bool = True
    """Whether fused code may replay small blocks as CUDA graphs, as `custom_ops.graphs` lets it."""
    eager_embeddings: bool = False
    """Whether compiled code leaves out the table of tokens, as with `compile.embeddings=false`."""
    ddp: bool = False
    """Whole weights on every rank, under DistributedDataParallel."""
    served: bool = False
    """For inference: divided as a server does it, with no FSDP2 and no divided sequence."""
    reshard: bool = True
    """Whether FSDP2 frees a block's gathered weights after each use. A pipeline never does."""
    virtual_stages: int = 1
    """Chunks of layers on each rank of a pipeline, which take turns and so shorten its bubble."""
    batch: int | None = None
    """Sequences in a micro-batch, if not the workload's own number."""
    accumulation: int | None = None
    """Micro-batches in a step, if not the workload's own number."""

    @property
    def keeps_gathered(self) -> bool:
        """Weights are then gathered once a step, and gradients scattered once."""
        return not self.reshard or self.layout.pipeline > 1
