"""A stage: a dataclass of settings with one working method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from runner.pipeline.plan import Plan
    from runner.pipeline.run import Run
    from runner.pipeline.settings import Settings

Facts = dict[str, Any]
"""What was found, as JSON data. Units are seconds, bytes and FLOPs; what is unknown is None."""
MISSING: Any = "???"
"""OmegaConf's mark of a setting that must be given. A worker or a measured job need not import OmegaConf for it."""


@dataclass
class Stage(ABC):
    """The fields are the stage's Hydra schema. Check their values in `__post_init__`, with `InputError`.

    The module that holds the class must import without torch, so that bad input is refused at once.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    """Stages that must be in the pipeline, and earlier."""
    after: ClassVar[tuple[str, ...]] = ()
    """Stages that must be earlier if they are in the pipeline."""
    may_compile: ClassVar[bool] = True
    """Whether it runs code that could call torch.compile. If no stage does, Dynamo is not imported."""

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Read or check what lies outside this stage's own settings. It is called once, without torch."""

    def environment(self, settings: Settings) -> dict[str, str | None]:
        """Variables to set (None: to remove) before torch is imported."""
        return {}

    def warm_up(self) -> None:  # noqa: B027
        """Import the working modules and do the set-up that no model affects.

        Workers may be forked after this, so it must touch no device and run no tensor operation. It is called again
        before `run`, and what it changes in the process counts as an import, not as a leak.
        """

    def shards(self) -> int:
        """Over how many devices to spread the cases."""
        return 1

    @abstractmethod
    def run(self, run: Run, folder: Path) -> Facts | None:
        """Do the work. Change the process only through `run.undo`; your own facts about one case go in `case.facts`."""

    def finish(self, result: Facts, folder: Path) -> None:  # noqa: B027
        """Write what needs all parts of the run. It is called once, without torch, with the finished result.json."""
