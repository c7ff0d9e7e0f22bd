"""Each call of the fixture is a run that leaves its record in `parts/`. At the end they are joined into one."""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from runner.isolation.ledger import Ledger
from runner.pipeline import Part
from runner.pipeline.executor import Executor, Job
from runner.pipeline.plan import Plan
from runner.report.html import write_report
from runner.results.merge import merge_shards
from runner.results.result import CaseResult, Result, result_from_json, result_to_json
from runner.results.store import write_json


def record_call(plan: Plan, output: Path, call: str, own_shard: int | None) -> Result:
    """Runs whichever shards no worker has run, so a worker that died loses nothing."""
    records = []
    for shard in range(plan.shards) if own_shard is None else [own_shard]:
        folder = output / "parts" / hashlib.sha256(call.encode()).hexdigest()[:12] / str(shard)
        if not (folder / "record.json").exists():
            job = Job(plan, folder, Part(shard=shard, shards=plan.shards), shard, sweep_folder=output / "parts")
            folder.mkdir(parents=True, exist_ok=True)
            record = result_to_json(Executor(job).execute())
            write_json(folder / "record.json", plan.secrets.masked({"call": call, "record": record}))
        records.append(_read(folder / "record.json")[1])
    return merge_shards(records)


def _read(file: Path) -> tuple[str, Result]:
    data = json.loads(file.read_bytes())
    return data["call"], result_from_json(data["record"])


def join_records(plan: Plan, output: Path) -> Result | None:
    """Write the session's result.json and report. None where no test called the fixture."""
    shards = defaultdict(list)
    for call, record in map(_read, sorted(output.glob("parts/*/*/record.json"), key=lambda f: int(f.parent.name))):
        shards[call].append(record)
    if not shards:
        return None
    calls = {call: merge_shards(shards[call]) for call in sorted(shards)}
    cases: dict[str, CaseResult] = {}
    for call, record in calls.items():
        for case in record.cases:
            name = f"{case.name} ({call})" if case.name in cases else case.name
            cases[name] = replace(case, name=name, extra=case.extra | {"test": call})
    ledger = Ledger(replace(plan, stages={}), output, [])
    ledger.update(Part(), [replace(merge_shards(list(calls.values())), cases=list(cases.values()), stages=[])])
    result = ledger.close()
    plan.stages["benchmark"].finish(result_to_json(result), output)
    write_report(output)
    return result
