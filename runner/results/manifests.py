"""The files that list other files: sweep.json, summary.json, and an archive's manifest.json."""

from dataclasses import dataclass, field
from typing import Any

from runner.results.result import Error
from runner.results.store import FORMAT


@dataclass(slots=True)
class Command:
    """How a sweep was started."""

    cwd: str
    config_dir: str | None = None
    config_name: str | None = None
    axes: list[dict[str, Any]] = field(default_factory=list)
    """Every override, with its values in Hydra's grammar."""


@dataclass(slots=True)
class Code:
    """What must not change between the parts of a sweep."""

    versions: dict[str, str]
    runner: str
    """A digest of mfu-runner's own files."""
    configs: dict[str, str | None] = field(default_factory=dict)
    """The SHA-256 of each of the user's YAML files."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """Those that settings read from the environment, but for secrets."""


@dataclass(slots=True, kw_only=True)
class SweepManifest:
    """What a sweep was asked to run."""

    format: int = FORMAT
    axes: dict[str, list[Any]]
    overrides: list[str] = field(default_factory=list)
    """Those that all points share."""
    command: Command | None = None
    code: Code | None = None


@dataclass(slots=True, kw_only=True)
class PointSummary:
    index: int | None = None
    folder: str | None = None
    overrides: list[str] = field(default_factory=list)
    swept: dict[str, Any]
    status: str
    """The run's, or `changed` where it loaded another version of a file than the earlier points."""
    error: Error | None = None
    cases: list[dict[str, Any]] = field(default_factory=list)
    """The figures of summary.csv. The point's result.json has them all."""


@dataclass(slots=True, kw_only=True)
class Summary:
    """How each point of a sweep ended."""

    format: int = FORMAT
    axes: dict[str, list[Any]] = field(default_factory=dict)
    points: list[PointSummary]


@dataclass(slots=True, kw_only=True)
class ArchiveManifest:
    format: int = FORMAT
    sha256: dict[str, str]
    """Of every other file in the archive, by its name there."""
