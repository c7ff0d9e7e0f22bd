"""`workload=hf`: a transformers model, built from its config alone."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.devices.dtypes import short_name
from runner.errors import InputError, require_range
from runner.pipeline import Case, Run, UndoLog
from runner.stages.workload.base import Workload

MOST_TOKENS = 2**27


@dataclass
class StandIn:
    """What differs in the small model that a CPU measures in place of the real one."""

    batch: int = 1
    seq: int | None = None
    config: dict[str, Any] = field(default_factory=dict)


@dataclass
class HfWorkload(Workload):
    step: str = "train"
    model: str | None = None
    """A hub id, or a folder with config.json."""
    model_type: str | None = None
    """Instead of `model`: an architecture of transformers, such as llama, with its default config."""
    name: str | None = None
    """The case's name, where that of the model will not do."""
    config: dict[str, Any] = field(default_factory=dict)
    """Fields to change in the model's config, such as num_hidden_layers."""
    model_class: str | None = None
    """A class of transformers, such as BertForMaskedLM. By default the config's own, or its usual task's."""
    batch: int = 1
    seq: int | None = None
    """Tokens in a sequence, frames in a clip, or samples in a waveform. By default a usual length for the model."""
    attention: str | None = None
    """transformers' attn_implementation: sdpa, eager, flex_attention, flash_attention_2 and so on."""
    checkpointing: bool = False
    pretrained: bool = False
    """Load the real weights. Speed rarely depends on them."""
    trust_remote_code: bool = False
    stand_in: StandIn | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.model_type):
            raise InputError("workload=hf needs workload.model=<hub id, or folder with config.json>.")
        if self.model and self.model_type:
            raise InputError("workload.model cannot replace a preset's model_type. Use workload=hf workload.model=...")
        if self.pretrained and not self.model:
            raise InputError("workload.pretrained needs workload.model, to say whose weights.")
        for config in (self.config, self.stand_in.config if self.stand_in else {}):
            _refuse_dtype(config, "workload.config")
        require_range("workload.batch", self.batch, 1, MOST_TOKENS)
        require_range("workload.seq", self.seq, 2 if self.step == "decode" else 1, MOST_TOKENS)
        require_range("workload.batch times workload.seq", self.batch * (self.seq or 1), 1, MOST_TOKENS)

    def warm_up(self) -> None:
        super().warm_up()
        with UndoLog() as undo:
            # transformers imports torchao for quantised checkpoints, which we never load. That takes seconds, and
            # initialises the GPU, after which no worker can be forked.
            if "torchao" not in sys.modules:
                undo.set_item(sys.modules, "torchao", None)
            import runner.stages.workload.hf.recipe  # noqa: F401
            from runner.workloads.hf.models import import_architecture

            import_architecture(self.model_type or "llama")

    def cases(self, run: Run, folder: Path) -> list[Case]:
        from runner.stages.workload.hf.recipe import make_case

        name = self.name or self.model_type or Path(str(self.model)).name
        if run.device.is_accelerator or self.on_cpu == "full" or self.stand_in is None:
            return [make_case(name, self, "measured", run, folder)]
        sizes = self.stand_in
        small = replace(self, batch=sizes.batch, seq=sizes.seq, config=self.config | sizes.config, pretrained=False)
        return [
            make_case(f"{name} stand-in", small, "stand_in", run, folder),
            make_case(name, self, "bound_only", run, folder),
        ]


def _refuse_dtype(fields: dict[str, Any], path: str) -> None:
    for key, value in fields.items():
        if key in ("dtype", "torch_dtype"):
            raise InputError(f"{path}.{key} has no effect, as the run's dtype decides. Use dtype={short_name(value)}.")
        if isinstance(value, dict):
            _refuse_dtype(value, f"{path}.{key}")
