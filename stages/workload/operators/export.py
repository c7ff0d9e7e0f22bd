"""A stage that writes the shapes of a model's operators as a shape file."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from runner.errors import RunError
from runner.flops.counter import counting
from runner.pipeline import Case, Facts, Run, Stage
from runner.workloads.operators.catalogue import BUILT_IN
from runner.workloads.operators.declaration import Shape
from runner.workloads.operators.recorder import Found, ShapeRecorder
from runner.workloads.operators.shape_file import Entry, write_shape_file

log = logging.getLogger(__name__)

FILE = "shapes.yaml"
OPERATORS = {operator.name: operator for operator in BUILT_IN}


@dataclass
class ShapeExport(Stage):
    needs: ClassVar[tuple[str, ...]] = ("workload",)

    def run(self, run: Run, folder: Path) -> Facts | None:
        shapes: dict[str, dict[Shape, None]] = defaultdict(dict)
        for case in run.cases:
            if case.role != "stand_in":
                for name, shape in _shapes_of(case, run):
                    shapes[name][shape] = None
        if not shapes:
            raise RunError("The workload calls no operator of the suite.")
        entries = {name: Entry(list(found), OPERATORS[name].default_shapes.desc) for name, found in shapes.items()}
        write_shape_file(folder / FILE, entries)
        return {"file": FILE, "operators": len(shapes), "shapes": sum(map(len, shapes.values()))}


def _shapes_of(case: Case, run: Run) -> list[Found]:
    def on(device: str) -> list[Found]:
        recorder = ShapeRecorder()
        # The counter's mode knows the values of masks on meta, which transformers asks for.
        with counting(), case.open(device, "reference") as instance, recorder:
            instance.evaluate()
        return recorder.found

    try:
        return on("meta")
    except Exception:
        if case.role == "bound_only":
            raise
        log.info("%s does not run on meta, so its shapes are taken on the device", case.name, exc_info=True)
        return on(run.device.torch_device)
