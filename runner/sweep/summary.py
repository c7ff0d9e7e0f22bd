"""summary.json and summary.csv: a row for each point."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.masking import Secrets
from runner.report.spreadsheet import write_csv
from runner.results.files import RESULT, SUMMARY, Folder, RunFiles
from runner.results.manifests import PointSummary, Summary
from runner.results.provenance import OURS, changed_files
from runner.results.reader import read_run
from runner.results.result import CaseResult, Error, Result
from runner.results.store import write_json, write_text
from runner.sweep.grid import Grid, Point

PREDICTED = ("soc", "chips", "seconds", "low", "high", "mfu", "peak_memory", "fits")
COLUMNS = (
    *("folder", "status", "error", "case", "role"),
    *("seconds", "tokens_per_second", "flops_per_second", "mfu", "of_ceiling", "peak_memory"),
    *("bound_soc", "bound_min_seconds", "bound_max_mfu", "bound_fits"),
    *(f"prediction_{name}" for name in PREDICTED),
)


@dataclass
class Row:
    point: Point
    result: Result
    """Only its outcome, cases, device and our version, since a sweep holds a row for each point."""
    is_changed: bool = False
    """Whether it loaded another version of a file than the earlier points. `result.error` names the file."""

    @property
    def status(self) -> str:
        return "changed" if self.is_changed else self.result.status

    @property
    def measured(self) -> list[CaseResult]:
        """A stand-in does not count, nor does a point that failed, which an inaccurate one does."""
        cases = self.result.cases if self.status == "ok" else []
        return [case for case in cases if case.step_seconds and case.role == "measured"]


def result_in(point_folder: Path) -> Result | None:
    files = RunFiles(Folder(point_folder))
    return read_run(files, in_brief=True, analyse=False).record if files.has(RESULT) else None


def read_row(sweep_folder: Path, point: Point, sources: dict[str, str | None], problem: str | None = None) -> Row:
    """`sources` are those of the earlier points, and gain this one's. `problem` is why it may be unfinished."""
    result = result_in(sweep_folder / point.folder)
    if result is None or result.status == "running":
        error = Error(problem or "The launcher's job ended before the run did.", "launch")
        return Row(point, Result(status="crashed" if result else "failed", error=error, cases=[]))
    if changed := changed_files(sources, result.sources):
        message = f"{', '.join(changed)} changed during the sweep. Put the first version back, then resume the sweep."
        result.error = Error(message)
    else:
        sources |= result.sources
    version = {OURS: result.versions.get(OURS)}
    kept = Result(status=result.status, error=result.error, cases=result.cases, device=result.device, versions=version)
    return Row(point, kept, is_changed=bool(changed))


def write_summary(folder: Path, grid: Grid, rows: Sequence[Row]) -> None:
    points = [_summary_of(row) for row in rows]
    write_json(folder / SUMMARY, Summary(axes=grid.labels, points=points))
    lines = (
        case
        | {f"{kind}_{key}": value for kind in ("bound", "prediction") for key, value in (case.get(kind) or {}).items()}
        | {"folder": point.folder, "status": point.status, "error": point.error and point.error.message}
        | {"case": case.get("name"), **point.swept}
        for point in points
        for case in point.cases or [{}]
    )
    text = io.StringIO(newline="")
    write_csv(text, [*grid.labels, *COLUMNS], lines)
    write_text(folder / "summary.csv", text.getvalue())


def _summary_of(row: Row) -> PointSummary:
    return PointSummary(
        index=row.point.index,
        folder=row.point.folder,
        overrides=Secrets().masked_arguments(row.point.overrides),
        swept=row.point.swept,
        status=row.status,
        error=row.result.error,
        cases=[_figures_of(case) for case in row.result.cases],
    )


def _figures_of(case: CaseResult) -> dict[str, Any]:
    bound = case.bound
    return {
        "name": case.name,
        "role": case.role,
        "status": case.status,
        "seconds": case.step_seconds,
        "tokens_per_second": case.tokens_per_second,
        "flops_per_second": case.flops_per_second,
        "mfu": case.mfu,
        "of_ceiling": case.of_ceiling,
        "peak_memory": case.peak_memory,
        "bound": bound
        and {"soc": bound.soc, "min_seconds": bound.min_seconds, "max_mfu": bound.max_mfu, "fits": bound.fits},
        "prediction": case.prediction and {name: getattr(case.prediction, name) for name in PREDICTED},
    }


def set_aside(point_folder: Path) -> None:
    """What a point had measured is kept, out of the way of its new run."""
    attic = point_folder.parent / ".unfinished"
    attic.mkdir(exist_ok=True)
    point_folder.rename(attic / f"{len(list(attic.iterdir()))}_{point_folder.name}")
