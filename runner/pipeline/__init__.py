"""What a stage is written against. Importing this package does not import torch."""

from runner.pipeline.case import Case, Recipe, Transform
from runner.pipeline.run import Part, Run
from runner.pipeline.settings import Settings
from runner.pipeline.stage import Facts, Stage
from runner.undo import UndoLog

__all__ = ["Case", "Facts", "Part", "Recipe", "Run", "Settings", "Stage", "Transform", "UndoLog"]
