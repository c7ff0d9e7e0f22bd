"""`workload=hf`: a transformers model, built from its config alone."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.pipeline import Case, Run, UndoLog
from runner.pipeline.case import Role
from runner.results.records import INFERENCE_STEPS, Decoding, StepRecord
from runner.stages.workload.base import Workload, build_options
from runner.versions import require_supported
from runner.workloads.hf.settings import HfModel, refuse_dtype


@dataclass
class StandIn:
    """What differs in the small model that a CPU measures in place of the real one."""

    batch: int = 1
    seq: int | None = None
    config: dict[str, Any] = field(default_factory=dict)


@dataclass
class HfWorkload(HfModel, Workload):
    stand_in: StandIn | None = None

    def __post_init__(self) -> None:
        Workload.__post_init__(self)
        HfModel.__post_init__(self)
        refuse_dtype(self.stand_in.config if self.stand_in else {})

    def warm_up(self) -> None:
        require_supported("transformers", "Upgrade it, or use workload=callable or workload=operators.")
        super().warm_up()
        with UndoLog() as undo:
            # transformers imports torchao for quantised checkpoints, which we never load. That takes seconds, and
            # initialises the GPU, after which no worker can be forked.
            if "torchao" not in sys.modules:
                undo.set_item(sys.modules, "torchao", None)
            import runner.workloads.hf.recipe  # noqa: F401
            from runner.workloads.hf.models import import_architecture

            import_architecture(self.model_type or "llama")

    def cases(self, run: Run, folder: Path) -> list[Case]:
        name = self.name or self.model_type or Path(str(self.model)).name
        if run.device.is_accelerator or self.on_cpu == "full" or self.stand_in is None:
            return [_case(name, self, "measured", run, folder)]
        sizes = self.stand_in
        small = replace(self, batch=sizes.batch, seq=sizes.seq, config=self.config | sizes.config, pretrained=False)
        return [_case(f"{name} stand-in", small, "stand_in", run, folder), _case(name, self, "bound_only", run, folder)]


def _case(name: str, model: HfModel, role: Role, run: Run, folder: Path) -> Case:
    from runner.workloads.hf.models import local_files
    from runner.workloads.hf.recipe import HfRecipe

    for file in local_files(model):
        run.record_source(file)
    # Building a model imports its file and what that needs, such as transformers' own custom ops.
    with run.importing(f"the model {name}"):
        recipe = HfRecipe(model, build_options(run))
    (folder / f"{role}_config.json").write_text(recipe.config.to_json_string(), encoding="utf-8")
    case = Case(name, recipe, role, record=StepRecord(tokens=recipe.tokens, quantisation=recipe.quantisation))
    case.record.decoding = Decoding() if model.step in INFERENCE_STEPS else None
    if model.attention:
        # A swap, so that the reference, and with it the model FLOPs, is the same for every back end.
        case.add_transform("swap", recipe.swap_attention)
    return case
