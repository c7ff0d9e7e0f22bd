"""summary.json and summary.csv: a row for each point."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.masking import Secrets
from runner.report.spreadsheet import write_csv
from runner.results.fields import field
from runner.results.provenance import changed_files
from runner.results.store import FORMAT, write_json, write_text
from runner.sweep.grid import Grid, Point

Row = dict[str, Any]

FIGURES = ("seconds", "tokens_per_second", "flops_per_second", "mfu", "of_ceiling", "peak_memory")
BOUND = ("soc", "min_seconds", "max_mfu", "fits")


def read_result(folder: Path) -> dict[str, Any] | None:
    path = folder / "result.json"
    return json.loads(path.read_bytes()) if path.is_file() else None


def read_row(sweep_folder: Path, point: Point, sources: dict[str, str | None], problem: str | None = None) -> Row:
    """`sources` are those of the earlier points, and gain this one's. `problem` is why it may be unfinished."""
    result = read_result(sweep_folder / point.folder)
    if result is None or result["status"] == "running":
        error = {"stage": "launch", "message": problem or "The launcher's job ended before the run did."}
        result = {"status": "crashed" if result else "failed", "error": error, "cases": []}
    elif changed := changed_files(sources, result["sources"]):
        message = f"{', '.join(changed)} changed during the sweep. Put the first version back, then resume the sweep."
        result |= {"status": "changed", "error": {"stage": None, "message": message}}
    else:
        sources |= result["sources"]
    cases = [
        {
            **{key: case.get(key) for key in ("name", "role", "status", *FIGURES)},
            "seconds": field(case, "seconds", "median"),
            "bound": case.get("bound") and {key: case["bound"][key] for key in BOUND},
        }
        for case in result["cases"]
    ]
    overrides = Secrets().masked_arguments(point.overrides)
    return {**vars(point), "overrides": overrides, "status": result["status"], "error": result["error"], "cases": cases}


def swept_values(grid: Grid) -> dict[str, list[str]]:
    return {axis.key: [axis.label(position) for position in range(len(axis.values))] for axis in grid.swept}


def write_summary(folder: Path, grid: Grid, rows: Sequence[Row]) -> None:
    write_json(folder / "summary.json", {"format": FORMAT, "axes": swept_values(grid), "points": rows})
    columns = [axis.key for axis in grid.swept]
    columns += ["folder", "status", "error", "case", "role", *FIGURES, *(f"bound_{key}" for key in BOUND)]
    lines = (
        [
            *row["swept"].values(),
            *(row["folder"], row["status"], field(row, "error", "message"), case.get("name"), case.get("role")),
            *(case.get(key) for key in FIGURES),
            *(field(case, "bound", key) for key in BOUND),
        ]
        for row in rows
        for case in row["cases"] or [{}]
    )
    text = io.StringIO(newline="")
    write_csv(text, columns, lines)
    write_text(folder / "summary.csv", text.getvalue())


def set_aside(point_folder: Path) -> None:
    """What an unfinished point had measured is kept, out of the way of its new run."""
    attic = point_folder.parent / ".unfinished"
    attic.mkdir(exist_ok=True)
    point_folder.rename(attic / f"{len(list(attic.iterdir()))}_{point_folder.name}")
