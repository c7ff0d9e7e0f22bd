"""The run's one result.json, kept up to date from its parts' records."""

import time
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from runner.analysis.answers import derive
from runner.errors import InputError, RunError
from runner.pipeline import Part
from runner.pipeline.plan import Plan
from runner.pipeline.record import new_record
from runner.results import provenance
from runner.results.merge import merge_ranks, merge_repeats, merge_shards
from runner.results.outputs import MARKS_OF_A_RUN
from runner.results.store import FORMAT, as_json, write_json

WAY_OUT = "Choose another folder with hydra.run.dir or, for a sweep, hydra.sweep.dir."


class UnsavedError(RunError):
    """It carries the result, so that what was measured can still be shown."""

    def __init__(self, folder: Path, cause: OSError, result: dict[str, Any]) -> None:
        super().__init__(f"Cannot write in {folder}: {cause.strerror}. Finished runs are kept; make room and go on.")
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
        self.records: dict[Part, dict[str, Any]] = {}
        self._started = time.monotonic()
        self._head = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "overrides": plan.secrets.masked_arguments(overrides),
            "config": plan.secrets.masked(plan.config),
            "masked": plan.secrets.keys_masked(plan.config),
            "versions": provenance.versions(),
            "git": provenance.git_state(Path.cwd()),
        }

    def record_of(self, part: Part) -> dict[str, Any]:
        return self.records.setdefault(part, new_record(self.plan))

    def update(self, part: Part, record: dict[str, Any]) -> None:
        for rank, other in enumerate(record.pop("other_ranks", []), 1):
            self.records[Part(part.repeat, rank=rank, ranks=part.ranks)] = as_json(other)
        self.records[part] = record

    def end(self, part: Part, status: str, message: str, *, bad_input: bool = False) -> None:
        """Say how a part ended where its worker could not."""
        record = self.record_of(part)
        running = [stage for stage in record["stages"] if stage["status"] == "running"]
        stopped = [stage for stage in record["stages"] if stage["status"] == "interrupted"]
        where = "set-up"
        for stage in running + stopped:
            stage["status"], where = status, stage["name"]
        record.update(status=status, error={"stage": where, "message": message, "bad_input": bad_input})

    def write(self) -> None:
        write_json(self.folder / "result.json", self._assemble(final=False))

    def close(self) -> dict[str, Any]:
        result = self._assemble(final=True)
        try:
            write_json(self.folder / "result.json", result)
        except OSError as error:
            raise UnsavedError(self.folder, error, result) from error
        for entry, stage in zip(result["stages"], self.plan.stages.values(), strict=True):
            if (self.folder / entry["folder"]).is_dir():
                stage.finish(result, self.folder / entry["folder"])
        if result["masked"]:
            # Guards, graphs and generated code may quote the arguments of a user's function.
            for name in ("parts", *(entry["folder"] for entry in result["stages"])):
                self.plan.secrets.mask_files(self.folder / name)
        return result

    def _assemble(self, *, final: bool) -> dict[str, Any]:
        merged = self.plan.secrets.masked(self._merged())
        status = merged.pop("status")
        if not final:
            status = "running"
        elif status == "ok" and merged["error"]:
            status = "failed"
        elif status != "ok":
            for case in merged["cases"]:
                if case["status"] == "ok" and not case["seconds"] and case["role"] != "bound_only":
                    case.update(status="skipped", reason="The run ended before this case was timed.")
        seconds = time.monotonic() - self._started
        result = {"format": FORMAT, "status": status, "error": None, "seconds": seconds, **self._head, **merged}
        derive(result)
        return result

    def _merged(self) -> dict[str, Any]:
        parts = sorted(self.records, key=lambda part: (part.repeat, part.shard, part.rank))
        repeats = []
        for _, group in groupby(parts, lambda part: part.repeat):
            together = list(group)
            merge = merge_ranks if together[0].ranks > 1 else merge_shards
            repeats.append(merge([self.records[part] for part in together]))
        return merge_repeats(repeats or [new_record(self.plan)])
