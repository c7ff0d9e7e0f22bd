"""Measure how much of a chip's peak a PyTorch model or operator reaches."""

from pathlib import Path

__version__ = "0.2.0"

# In a copy of the repository that lost its symlinks, runner.stages and runner.conf are found beside this package.
if not Path(__file__).with_name("stages").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
