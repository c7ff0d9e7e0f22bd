import json

WORKLOADS = "tests.optimize.compile.workloads"


def on(workload, step="forward", backend="aot_eager"):
    """The overrides that compile one of workloads.py, or a target of the test's own."""
    return [
        "pipeline=[workload,compile]",
        "workload=callable",
        f"workload.target={workload if ':' in workload else f'{WORKLOADS}:{workload}'}",
        f"workload.step={step}",
        f"compile.backend={backend}",
    ]


def timeline(outcome):
    return [json.loads(line) for line in (outcome.stage_folder("compile") / "timeline.jsonl").read_text().splitlines()]


def events(outcome, event, phase=None):
    phases = (phase,) if phase else ("after", "instant")
    return [line for line in timeline(outcome) if line["event"] == event and line["phase"] in phases]


def succeeded(outcome):
    """The case's compile facts, once the run is known to be whole, right and clean."""
    assert outcome.result["status"] == "ok", outcome.result["error"]
    assert outcome.result["teardown"]["leaks"] == []
    facts = outcome.case["compile"]
    assert facts["compiled"], facts["reason"]
    assert facts["check"]["passed"], facts["check"]
    return facts
