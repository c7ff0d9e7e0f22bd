"""What one worker reports of its part. It holds only plain data, so that a process without torch can take it."""

from dataclasses import replace

import msgspec

from runner.pipeline.case import Case
from runner.pipeline.plan import Plan
from runner.results.migration import with_users_names
from runner.results.presets import Preset
from runner.results.result import CaseResult, PresetChoice, Presets, Result, StageResult, case_from_json
from runner.results.store import as_json


def new_record(plan: Plan) -> Result:
    asked = plan.settings.soc
    return Result(
        status="running",
        dtype=plan.settings.dtype,
        soc=PresetChoice(asked.name if asked else None),
        presets=Presets(asked),
        stages=[StageResult(name, "skipped", folder=f"{number}_{name}") for number, name in enumerate(plan.stages, 1)],
        cases=[],
    )


def record_chip(record: Result, soc: Preset | None, detected: Preset | None) -> None:
    """`soc` is the preset that was asked for."""
    is_present = bool(detected and (soc is None or soc.name == detected.name))
    asked = detected if is_present else soc
    record.soc, record.presets = PresetChoice(asked.name if asked else None, is_present), Presets(asked, detected)


def record_case(case: Case) -> CaseResult:
    """A fact that result.json cannot hold fails its case, and no other."""
    known = {"name": case.name, "role": case.role, "work": as_json(case.recipe.describe())}
    try:
        facts = as_json(replace(case.record, size=case.recipe.size)) | with_users_names(as_json(case.facts))
        return case_from_json(known | {"status": case.status, "reason": case.reason} | facts)
    except msgspec.ValidationError as error:
        case.fail(f"result.json cannot hold a fact of this case: {error}. Give a fact of your own another name.")
        return case_from_json(known | {"status": case.status, "reason": case.reason})
