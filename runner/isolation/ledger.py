"""The run's one result.json, kept up to date from its parts' records."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from runner.analysis.answers import derive
from runner.analysis.findings import add_findings
from runner.errors import InputError, RunError
from runner.pipeline import Part
from runner.pipeline.plan import Plan
from runner.pipeline.record import new_record
from runner.results import provenance
from runner.results.files import RESULT, Folder, RunFiles
from runner.results.merge import merge_ranks, merge_repeats, merge_shards
from runner.results.outputs import MARKS_OF_A_RUN
from runner.results.result import Error, Result, Status, result_from_json, result_to_json
from runner.results.store import write_json

WAY_OUT = "Choose another folder with hydra.run.dir or, for a sweep, hydra.sweep.dir."


class UnsavedError(RunError):
    """It carries the result, so that what was measured can still be shown."""

    def __init__(self, folder: Path, cause: OSError, result: Result) -> None:
        super().__init__(f"Cannot write in {folder}: {cause.strerror}. Finished runs are kept. Free some disk space.")
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's launcher pickles it, and wants only the message."""
        return RunError, self.args


def claim(folder: Path) -> None:
    """Take a folder for one run or sweep. Of two that race for it, one is refused."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. {WAY_OUT}") from error
    try:
        if any((folder / name).exists() for name in MARKS_OF_A_RUN):
            raise FileExistsError
        (folder / "runner.log").touch(exist_ok=False)
    except FileExistsError as error:
        raise InputError(f"{folder} already holds a run, and none is overwritten. {WAY_OUT}") from error
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. {WAY_OUT}") from error


class Ledger:
    def __init__(self, plan: Plan, folder: Path, overrides: Sequence[str]) -> None:
        self.plan, self.folder = plan, folder
        self.records: dict[Part, Result] = {}
        self._overrides = plan.secrets.masked_arguments(overrides)
        self._config, self._masked = plan.secrets.masked(plan.config), plan.secrets.keys_masked(plan.config)
        self._git = provenance.git_state(Path.cwd())
        self._committed = provenance.commit_date(Path.cwd(), self._git.commit) if self._git else None
        self._started, self._clock_at_start = datetime.now().astimezone(), time.monotonic()

    def record_of(self, part: Part) -> Result:
        return self.records.setdefault(part, new_record(self.plan))

    def update(self, part: Part, records: list[Result]) -> None:
        """The part's own record, then those of ranks 1 and up, if it has them."""
        for rank, record in enumerate(records[1:], 1):
            self.records[replace(part, rank=rank)] = record
        self.records[part] = records[0]

    def end(self, part: Part, status: Status, message: str, *, bad_input: bool = False) -> None:
        """Say how a part ended where its worker could not."""
        record, where = self.record_of(part), "set-up"
        for stage in record.stages:
            if stage.status in ("running", "interrupted"):
                stage.status, where = status, stage.name
        record.status, record.error = status, Error(message, where, bad_input)

    def write(self) -> None:
        result = replace(self._merged(), status="running")
        derive(result)
        write_json(self.folder / RESULT, result_to_json(result))

    def close(self) -> Result:
        result = self._merged()
        if result.status != "ok":
            for case in result.cases:
                if case.status == "ok" and not case.seconds and case.role != "bound_only":
                    case.status, case.reason = "skipped", "The run ended before this case was timed."
        elif result.error:
            result.status = "failed"
        derive(result)
        add_findings(result, RunFiles(Folder(self.folder)))
        data = result_to_json(result)
        try:
            write_json(self.folder / RESULT, data)
        except OSError as error:
            raise UnsavedError(self.folder, error, result) from error
        for entry, stage in zip(result.stages, self.plan.stages.values(), strict=True):
            if (self.folder / entry.folder).is_dir():
                stage.finish(data, self.folder / entry.folder)
        if result.masked:
            # Guards, graphs and generated code may quote the arguments of a user's function.
            for name in ("parts", *(entry.folder for entry in result.stages)):
                self.plan.secrets.mask_files(self.folder / name)
        return result

    def _merged(self) -> Result:
        """A masked copy. Masking comes before analysis, which cuts long messages short."""
        parts = sorted(self.records, key=lambda part: (part.repeat, part.shard, part.rank))
        repeats = []
        for _, group in groupby(parts, lambda part: part.repeat):
            together = list(group)
            merge = merge_ranks if together[0].ranks > 1 else merge_shards
            repeats.append(merge([self.records[part] for part in together]))
        merged = result_to_json(merge_repeats(repeats or [new_record(self.plan)]))
        return replace(
            result_from_json(self.plan.secrets.masked(merged)),
            seconds=time.monotonic() - self._clock_at_start,
            started=self._started.isoformat(timespec="seconds"),
            overrides=self._overrides,
            config=self._config,
            masked=self._masked,
            versions={**provenance.versions()},
            git=self._git,
            committed=self._committed,
        )
