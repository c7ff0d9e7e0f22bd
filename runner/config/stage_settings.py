"""A setting on the command line must act. An experiment's own settings may belong to stages that are left out."""

import re
from collections.abc import Collection, Iterable

from runner.config.overrides import Axis
from runner.errors import InputError
from runner.pipeline.plan import Plan


def idle_stages(plan: Plan) -> set[str]:
    """Those that have settings and are not in the pipeline."""
    sections = {key for key, value in plan.config.items() if isinstance(value, dict) and "_target_" in value}
    return sections - plan.stages.keys() - ({"custom_ops"} if plan.script else set())


def require_stages_run(axes: Iterable[Axis], idle: Collection[str]) -> None:
    for axis in axes:
        # `group@package` puts the option under the package.
        stage = re.split(r"[./]", axis.key.rpartition("@")[2])[0]
        if stage in idle and axis.prefix != "~":
            is_swept = len(axis.values) > 1
            way_out = f" To drop an axis of an experiment, add '~{axis.key}'." if is_swept else ""
            raise InputError(
                f"{axis.key} would have no effect, since the stage '{stage}' is not in the pipeline"
                f"{' of every point' if is_swept else ''}. Add the stage, or leave the setting out.{way_out}"
            )
