"""What one worker reports: the facts of its part, as JSON data."""

from dataclasses import asdict, replace
from typing import Any

from runner.pipeline.case import Case
from runner.pipeline.plan import Plan


def new_record(plan: Plan) -> dict[str, Any]:
    soc = plan.settings.soc
    return {
        "status": "running",
        "error": None,
        "device": {"kind": None, "name": None},
        "dtype": asdict(plan.settings.dtype),
        "soc": {"name": soc and soc.name, "present": False},
        "presets": {"asked": soc and asdict(soc), "detected": None},
        "environment": {},
        "sources": {},
        "stages": [
            {"name": name, "status": "skipped", "seconds": None, "folder": f"{number}_{name}", "facts": {}}
            for number, name in enumerate(plan.stages, 1)
        ],
        "teardown": {"clean": None, "leaks": [], "imports": []},
        "cases": [],
    }


def record_case(case: Case) -> dict[str, Any]:
    known = {"name": case.name, "status": case.status, "reason": case.reason, "role": case.role}
    record = replace(case.record, size=case.recipe.size)
    return {**known, "work": case.recipe.describe(), **asdict(record), **case.facts}
