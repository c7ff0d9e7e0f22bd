"""Whatever the schema lets through, every reader shows without a traceback."""

import io
import json
import random

import pytest
from rich.console import Console

from runner.__main__ import main
from runner.report.terminal import print_run
from runner.results.reader import open_stored
from tests.results import samples

TRIALS = 100
FACTS = ["work", "flops", "compile", "seconds", "profile", "ceiling", "bound", "mfu", "of_ceiling", "size", "tokens"]
ODD_VALUES = [None, None, None, 0, 0, 1e-12, 1e25, "", "<b>", [], {}, [None], {"a": None}, True, -1]


def slots(record):
    """Every place in a JSON value, as its container and key."""
    for key in list(record) if isinstance(record, dict) else range(len(record)) if isinstance(record, list) else ():
        yield record, key
        yield from slots(record[key])


def full_result(suite):
    breaks = [{"reason": "print", "where": "model.py:88", "count": 2}]
    telemetry = {"clock_hz": 1.7e9, "least_clock_hz": 1.6e9, "throttling": ["power"], "other_processes": 1}
    facts = {
        "compile": samples.compiled(breaks=breaks, cache_misses=1),
        "telemetry": telemetry,
        "swaps": [{"target": "a", "op": "b", "ran": True}],
        "baseline_seconds": samples.timing(0.2),
        "seconds": samples.timing(0.25, 0.26),
        "flops": samples.count(uncounted=[{"op": "mine::op"}], hardware=12 * 10**13, by_phase={"recompute": 1}),
        "ranks": samples.ranks(2, slow=1),
        "steps": [{"seconds": 0.25, "flops": 10**14, "number": number} for number in (4, 5)],
        "job": {"seconds": 9, "parts": {"steps": 9}},
        "size": {"state_bytes": 10**12},
    }
    work = {"kind": "operator"} if suite else {}
    result = samples.result(samples.attributed_case(work=work, **facts), overrides=["n=1"], git={"commit": "a"})
    result["soc"]["present"] = False
    result["stages"][0]["facts"] = {"settings": [{"key": "k", "old": 1, "new": 2, "why": "user", "took_effect": False}]}
    return result


@pytest.mark.parametrize("suite", [False, True])
def test_a_result_with_facts_missing_or_odd(tmp_path, capsys, suite):
    sweep = samples.write_sweep(tmp_path / "sweep", {"n": [0, 1]}, lambda _: [samples.profiled_case()], code="x")
    later = samples.write_run(tmp_path / "later", samples.profiled_case(), overrides=["n=1"], git={"commit": "b"})
    chance, whole, shown = random.Random(suite), json.dumps(full_result(suite)), 0
    for _ in range(TRIALS):
        result = json.loads(whole)
        container, key = chance.choice(list(slots(result)))
        container[key] = chance.choice(ODD_VALUES)
        for fact in chance.sample(FACTS, 3):
            for case in result["cases"] if isinstance(result["cases"], list) else ():
                if isinstance(case, dict):
                    case.pop(fact, None)
        (sweep / "1/result.json").write_text(json.dumps(result))
        if (status := main(["report", str(sweep / "1")])) == 0:
            shown += 1
            with open_stored(sweep / "1") as stored:
                print_run(stored.runs[0].record, sweep, Console(file=io.StringIO()))
            assert main(["report", str(sweep)]) == 0
            assert main(["report", str(sweep / "1"), str(later), "-o", str(tmp_path / "history.html")]) == 0
            assert main(["compare", str(sweep), "--axis", "n", chance.choice(["--html", "--json"])]) == 0
        assert status in (0, 2)
        capsys.readouterr()
    assert shown > TRIALS / 5
