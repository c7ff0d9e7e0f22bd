"""Opens a run or a sweep, from a folder or an archive alike."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from runner.analysis.findings import add_findings
from runner.analysis.losses import losses_of
from runner.analysis.memory import with_memory_needed
from runner.errors import InputError
from runner.garbage import collections_paused
from runner.masking import REFERENCE, Secrets, holds_secret
from runner.results.files import RESULT, SUMMARY, SWEEP, Files, Folder, RunFiles
from runner.results.manifests import PointSummary, Summary, SweepManifest
from runner.results.mappings import as_label, label_of, lookup
from runner.results.migration import migrate_counts, migrate_names
from runner.results.result import Result, result_from_json
from runner.results.store import as_json, load, naming_damage, parse

# Most of a result's size, and needed of only a few points of a sweep.
BREAKDOWNS = (
    *(("flops", name) for name in ("by_module", "by_operator")),
    *(("profile", name) for name in ("operators", "kernels", "modules", "shapes")),
)


@dataclass(eq=False, kw_only=True)
class StoredRun(RunFiles):
    record: Result
    """For a point of a sweep, without its breakdowns by module, operator and kernel."""
    result: dict[str, Any]
    """The same as JSON data, with every field that was stored."""
    swept: dict[str, str] = field(default_factory=dict)
    """This point's value on each axis of its sweep."""
    file_name: str = RESULT

    def in_full(self) -> "StoredRun":
        return replace(read_run(self), swept=self.swept) if self.folder else self

    def masked(self) -> "StoredRun":
        """For whatever is shown or passed on. Version 0.1.0 stored secrets as they were."""
        if not has_plain_secret(self.record):
            return self
        secrets = secrets_in([self.record])
        again = read_run(RunFiles(self.files, self.folder, secrets), self.file_name, in_brief=bool(self.folder))
        return replace(again, swept=secrets.masked(self.swept))

    @property
    def label(self) -> str:
        return label_of(self.swept) or self.folder.rstrip("/")

    def label_on(self, axes: list[str]) -> str:
        return label_of({key: value for key, value in self.swept.items() if key in axes})


@dataclass
class Stored:
    files: Files
    sweep: SweepManifest | None
    """A folder of unrelated runs has none."""
    runs: list[StoredRun]
    points_without_result: list[PointSummary]
    """Those that were skipped or never ran."""

    @property
    def is_sweep(self) -> bool:
        return len(self.runs) != 1 or bool(self.runs[0].folder)

    def masked(self) -> "Stored":
        return replace(self, runs=[run.masked() for run in self.runs])

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(key for run in self.runs for key in run.swept))

    @property
    def commits(self) -> set[str]:
        return {run.record.git.commit for run in self.runs if run.record.git}


def joined(parts: Sequence[Stored]) -> Stored:
    """Runs from several places, as if they lay loose in one folder."""
    if len(parts) == 1:
        return parts[0]
    runs = [run for part in parts for run in part.runs]
    axes = _keys_that_differ(runs)
    runs = [replace(run, swept={key: as_label(text) for key, text in _typed_values(run, axes).items()}) for run in runs]
    return Stored(parts[0].files, None, runs, [point for part in parts for point in part.points_without_result])


@contextmanager
def open_stored(path: Path, *, analyse_points: bool = True) -> Iterator[Stored]:
    """`path` is a folder, its result.json, or an archive. Whatever is wrong with it is an InputError.

    Without `analyse_points`, a point that was stored with no losses and findings gets them only from `in_full`.
    """
    with collections_paused(), ExitStack() as stack:
        files: Files
        if path.is_dir():
            files = Folder(path)
        elif not path.is_file():
            raise InputError(f"{path} does not exist. Give the folder of a run or a sweep, or an archive of one.")
        elif path.name in (RESULT, SWEEP, SUMMARY):
            files = Folder(path.parent)
        elif path.suffix.lower() == ".json":
            files = Folder(path.parent)
            yield Stored(files, None, [read_run(RunFiles(files), path.name)], [])
            return
        else:
            from runner.results.archive import Archive

            files = stack.enter_context(closing(Archive(path)))
        yield _read(files, analyse_points)


def _read(files: Files, analyse_points: bool) -> Stored:
    folders = files.run_folders()
    sweep = load(files.read(SWEEP), files.path / SWEEP, SweepManifest) if files.has(SWEEP) else None
    if not folders and not sweep:
        raise InputError(f"{files.path} holds no {RESULT}. Give the folder of a run or a sweep, or an archive of one.")
    points = load(files.read(SUMMARY), files.path / SUMMARY, Summary).points if sweep and files.has(SUMMARY) else []
    point_in = {f"{PurePosixPath(point.folder)}/": point for point in points if point.folder}
    runs = [
        read_run(RunFiles(files, each), in_brief=bool(each), analyse=analyse_points or not each) for each in folders
    ]
    axes = [key.lstrip("+") for key in sweep.axes] if sweep else _keys_that_differ(runs)
    for run in runs:
        # A killed sweep may have written no summary.
        given = point_in[run.folder].swept if run.folder in point_in else _typed_values(run, axes)
        run.swept = {key.lstrip("+"): as_label(str(value)) for key, value in given.items()}
    position = {folder: index for index, folder in enumerate(point_in)}
    runs.sort(key=lambda run: position.get(run.folder, len(position)))
    found = set(folders)
    absent = [point for point in points if not point.folder or f"{PurePosixPath(point.folder)}/" not in found]
    return Stored(files, sweep, runs, absent)


def read_run(place: RunFiles, name: str = RESULT, *, in_brief: bool = False, analyse: bool = True) -> StoredRun:
    where = place.files.path / place.folder / name
    data = parse(place.files.read(place.folder + name), where)
    data = place.secrets.masked(data) if place.secrets else data
    migrate_names(data)
    if analyse and data.get("findings") is None:
        _add_analysis(data, _typed(data, where), place)
    if in_brief:
        _drop_breakdowns(data)
    return StoredRun(place.files, place.folder, place.secrets, record=_typed(data, where), result=data, file_name=name)


def _typed(data: dict[str, Any], where: Path) -> Result:
    with naming_damage(where):
        record = result_from_json(data)
    for case, stored in zip(record.cases, data["cases"], strict=True):
        # Version 0.1.0 said `fits: true` from the weights alone, and gave the state of all chips as one chip's.
        if case.bound and "least_bytes" not in stored["bound"]:
            case.bound = with_memory_needed(case.bound, case, record)
            stored["bound"] |= as_json(case.bound)
    return record


def _add_analysis(data: dict[str, Any], record: Result, place: RunFiles) -> None:
    """For a run that was killed, or that an earlier version stored."""
    migrate_counts(record)
    add_findings(record, place)
    data["findings"] = as_json(record.findings)
    for case, stored in zip(record.cases, data["cases"], strict=True):
        stored |= {"losses": losses_of(case), "findings": as_json(case.findings)}


def _drop_breakdowns(data: dict[str, Any]) -> None:
    for case in cases if isinstance(cases := data.get("cases"), list) else ():
        for facts, breakdown in BREAKDOWNS:
            with suppress(KeyError, TypeError):
                del case[facts][breakdown]


def has_plain_secret(record: Result) -> bool:
    return record.masked is None and holds_secret([record.config, _read_from_variables(record)])


def secrets_in(records: Iterable[Result]) -> Secrets:
    secrets = Secrets()
    for record in records:
        secrets.learn([record.config, _read_from_variables(record)]).learn_arguments(record.overrides)
    return secrets


def _read_from_variables(record: Result) -> dict[str, Any]:
    """Each setting that was typed as `${oc.env:NAME}`, under NAME."""
    typed = record.overridden.items()
    return {name: lookup(record.config, key) for key, text in typed for name in REFERENCE.findall(text)}


def _keys_that_differ(runs: list[StoredRun]) -> list[str]:
    given = [run.record.overridden for run in runs]
    keys = dict.fromkeys(key for overrides in given for key in overrides)
    return [key for key in keys if len({overrides.get(key) for overrides in given}) > 1]


def _typed_values(run: StoredRun, axes: list[str]) -> dict[str, str]:
    given = run.record.overridden
    return {key: given[key] for key in axes if key in given}
