"""Each call of the fixture is a run that leaves its record in `parts/`. At the end they are joined into one."""

import hashlib
import itertools
import json
from dataclasses import replace
from pathlib import Path

from runner.isolation.ledger import Ledger
from runner.pipeline import Facts, Part
from runner.pipeline.executor import Executor, Job
from runner.pipeline.plan import Plan
from runner.report.html import write_report
from runner.results.merge import merge_shards
from runner.results.store import write_json


def record_call(plan: Plan, output: Path, call: str, own_shard: int | None) -> Facts:
    """Runs whichever shards no worker has run, so a worker that died loses nothing."""
    records = []
    for shard in range(plan.shards) if own_shard is None else [own_shard]:
        folder = output / "parts" / hashlib.sha256(call.encode()).hexdigest()[:12] / str(shard)
        if not (folder / "record.json").exists():
            job = Job(plan, folder, Part(shard=shard, shards=plan.shards), shard, sweep_folder=output / "parts")
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / "record.json", plan.secrets.masked({**Executor(job).execute(), "call": call}))
        records.append(json.loads((folder / "record.json").read_bytes()))
    return merge_shards(records)


def join_records(plan: Plan, output: Path) -> Facts | None:
    """Write the session's result.json and report. None where no test called the fixture."""
    files = sorted(output.glob("parts/*/*/record.json"), key=lambda file: int(file.parent.name))
    if not files:
        return None
    records = [json.loads(file.read_bytes()) for file in files]
    by_call = itertools.groupby(sorted(records, key=lambda record: record["call"]), lambda record: record["call"])
    calls = [merge_shards(list(shards)) for _, shards in by_call]
    cases: dict[str, Facts] = {}
    for call in calls:
        for case in call["cases"]:
            name = f"{case['name']} ({call['call']})" if case["name"] in cases else case["name"]
            cases[name] = {**case, "name": name, "test": call["call"]}
    joined = {**merge_shards(calls), "cases": list(cases.values())}
    del joined["call"]
    ledger = Ledger(replace(plan, stages={}), output, [])
    ledger.update(Part(), {**joined, "stages": []})
    result = ledger.close()
    plan.stages["benchmark"].finish(result, output)
    write_report(output)
    return result
