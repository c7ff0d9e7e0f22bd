"""What earlier versions wrote, in today's terms. Stored files are never changed."""

from typing import Any, get_type_hints

import msgspec

from runner.results.records import StepRecord
from runner.results.result import Result
from runner.results.store import decode

# The schema of 0.1.0 left these names free, so a user's stage may have facts of its own under them.
ANSWERS_ADDED = ("losses", "findings")
RECORDS_ADDED = ("inputs", "candidate", "fp8", "not_swapped", "check", "memory")
RECORD_TYPES = get_type_hints(StepRecord)


def with_users_names(facts: dict[str, Any]) -> dict[str, Any]:
    """A user's fact under a name that is now ours is kept, as `user_NAME`."""
    return {f"user_{name}" if _is_users(name, value) else name: value for name, value in facts.items()}


def _is_users(name: str, value: object) -> bool:
    if name in RECORDS_ADDED and value:
        try:
            decode(value, RECORD_TYPES[name])
        except msgspec.ValidationError:
            return True
    return name in ANSWERS_ADDED


def migrate_names(data: dict[str, Any]) -> None:
    if "findings" not in data and isinstance(cases := data.get("cases"), list):
        data["cases"] = [with_users_names(case) if isinstance(case, dict) else case for case in cases]


def migrate_counts(record: Result) -> None:
    """Before `has_dense_mask`, only a note told of one."""
    for case in record.cases:
        if case.flops and any("dense mask" in note for note in case.flops.notes):
            case.flops.has_dense_mask = True
