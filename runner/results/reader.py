"""Opens a run or a sweep, from a folder or an archive alike."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from runner.analysis.memory import correct_stored_bounds
from runner.errors import InputError
from runner.garbage import collections_paused
from runner.masking import REFERENCE, Secrets, holds_secret
from runner.results.fields import RESULT, SUMMARY, SWEEP, Json, as_label, field
from runner.results.files import Files, Folder
from runner.results.schema import checked, parse

# Most of a result's size, and needed of only a few points of a sweep.
BREAKDOWNS = (("flops", "by_module"), ("flops", "by_operator"), ("profile", "operators"), ("profile", "kernels"))


@dataclass(eq=False)
class StoredRun:
    files: Files
    folder: str
    """Within `files`: empty for a lone run, else ending in `/`."""
    result: Json
    """For a point of a sweep, without its breakdowns by module, operator and kernel."""
    swept: dict[str, str]
    """This point's value on each axis of its sweep."""
    secrets: Secrets | None = None
    """Those that the stored files hold, and `result` no longer does."""

    def in_full(self) -> "StoredRun":
        if not self.folder:
            return self
        result = _load(self.files, self.folder + RESULT, "result")
        return replace(self, result=self.secrets.masked(result) if self.secrets else result)

    def has(self, name: str) -> bool:
        return self.files.has(self.folder + name)

    def read(self, name: str) -> bytes:
        content = self.files.read(self.folder + name)
        return self.secrets.mask_bytes(content) if self.secrets else content

    def masked(self) -> "StoredRun":
        """For whatever is shown or passed on. Version 0.1.0 stored secrets as they were."""
        if not has_plain_secret(self.result):
            return self
        secrets = secrets_in([self.result])
        return replace(self, result=secrets.masked(self.result), swept=secrets.masked(self.swept), secrets=secrets)

    @property
    def label(self) -> str:
        return self.label_on(list(self.swept)) or self.folder.rstrip("/")

    def label_on(self, axes: list[str]) -> str:
        return " ".join(f"{key}={value}" for key, value in self.swept.items() if key in axes)


@dataclass
class Stored:
    files: Files
    sweep: Json | None
    """sweep.json. A folder of unrelated runs has none."""
    runs: list[StoredRun]
    points_without_result: list[Json]
    """The summary's entries for points that were skipped or never ran."""

    @property
    def is_sweep(self) -> bool:
        return len(self.runs) != 1 or bool(self.runs[0].folder)

    def masked(self) -> "Stored":
        return replace(self, runs=[run.masked() for run in self.runs])

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(key for run in self.runs for key in run.swept))


@contextmanager
def open_stored(path: Path, *, check: bool = True) -> Iterator[Stored]:
    """`path` is a folder, its result.json, or an archive. Whatever is wrong with it is an InputError.

    `check=False` passes over the schema, for what this process has just written.
    """
    with collections_paused(), ExitStack() as stack:
        files: Files
        if path.is_dir():
            files = Folder(path)
        elif not path.is_file():
            raise InputError(f"{path} does not exist. Give the folder of a run or a sweep, or an archive of one.")
        elif path.name in (RESULT, SWEEP, SUMMARY):
            files = Folder(path.parent)
        elif path.suffix == ".json":
            files = Folder(path.parent)
            yield Stored(files, None, [StoredRun(files, "", _load(files, path.name, "result"), {})], [])
            return
        else:
            from runner.results.archive import Archive

            files = stack.enter_context(closing(Archive(path)))
        yield _read(files, check)


def _read(files: Files, check: bool) -> Stored:
    load = partial(_load, files, check=check)
    folders = files.run_folders()
    sweep = load(SWEEP, "sweep") if files.has(SWEEP) else None
    if not folders and not sweep:
        raise InputError(f"{files.path} holds no {RESULT}. Give the folder of a run or a sweep, or an archive of one.")
    points = load(SUMMARY, "summary")["points"] if sweep and files.has(SUMMARY) else []
    point_in = {f"{PurePosixPath(point['folder'])}/": point for point in points if point["folder"]}
    results = {folder: load(folder + RESULT, "result", in_brief=bool(folder)) for folder in folders}
    axes = [key.lstrip("+") for key in sweep["axes"]] if sweep else _keys_that_differ(list(results.values()))
    runs = []
    for folder, result in results.items():
        swept = point_in[folder]["swept"] if folder in point_in else _swept(result, axes)
        runs.append(
            StoredRun(files, folder, result, {key.lstrip("+"): as_label(str(value)) for key, value in swept.items()})
        )
    position = {folder: index for index, folder in enumerate(point_in)}
    runs.sort(key=lambda run: position.get(run.folder, len(position)))
    found = set(folders)
    absent = [point for point in points if not point["folder"] or f"{PurePosixPath(point['folder'])}/" not in found]
    return Stored(files, sweep, runs, absent)


def _load(files: Files, name: str, kind: str, *, check: bool = True, in_brief: bool = False) -> Json:
    record = parse(files.read(name), files.path / name)
    if in_brief:
        _drop_breakdowns(record)
    record = checked(record, files.path / name, kind) if check else record
    if kind == "result":
        correct_stored_bounds(record)
    return record


def _drop_breakdowns(result: Json) -> None:
    for case in cases if isinstance(cases := result.get("cases"), list) else ():
        for facts, breakdown in BREAKDOWNS:
            if field(case, facts, breakdown):
                del case[facts][breakdown]


def has_plain_secret(result: Json) -> bool:
    return "masked" not in result and holds_secret([result.get("config"), _read_from_variables(result)])


def secrets_in(results: Iterable[Json]) -> Secrets:
    secrets = Secrets()
    for result in results:
        secrets.learn([result.get("config"), _read_from_variables(result)])
        secrets.learn_arguments(result.get("overrides") or [])
    return secrets


def _read_from_variables(result: Json) -> Json:
    """Each setting that was typed as `${oc.env:NAME}`, under NAME."""
    typed = overridden(result).items()
    return {name: field(result, "config", *key.split(".")) for key, text in typed for name in REFERENCE.findall(text)}


def overridden(result: Json) -> dict[str, str]:
    overrides = (override.partition("=") for override in result.get("overrides") or [])
    return {key.lstrip("+"): value for key, _, value in overrides if not key.startswith("hydra.")}


def _keys_that_differ(results: list[Json]) -> list[str]:
    given = [overridden(result) for result in results]
    keys = dict.fromkeys(key for overrides in given for key in overrides)
    return [key for key in keys if len({overrides.get(key) for overrides in given}) > 1]


def _swept(result: Json, axes: list[str]) -> Json:
    """From the run's own overrides, where no summary lists it: a killed sweep may have written none."""
    given = overridden(result)
    return {key: given[key] for key in axes if key in given}
