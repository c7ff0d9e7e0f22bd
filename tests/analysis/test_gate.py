import csv
import io
import json

import numpy as np
import pytest

from runner.__main__ import main
from runner.analysis.comparison import compare
from runner.analysis.gate import gate_failures
from runner.analysis.pairing import Side
from runner.analysis.significance import Rule
from runner.results.merge import merge_repeats
from runner.results.reader import StoredRun
from tests.results.samples import case, five, operator, record, timing, write_run, write_sweep

MIB = 2**20


@pytest.fixture
def stored(tmp_path):
    return lambda *cases, **fields: write_run(tmp_path / f"run{len(list(tmp_path.iterdir()))}", *cases, **fields)


@pytest.fixture
def reasons(capsys):
    def run(*arguments):
        status = main(["compare", *map(str, arguments), "--fail-on-regression", "--json"])
        document = json.loads(capsys.readouterr().out)
        assert (status, document["regressions"]) == (bool(document["failures"]), len(document["failures"]))
        return " | ".join(failure["reason"] for failure in document["failures"])

    return run


def gauged(seconds, gauge):
    return case(seconds={**five(seconds), "gauge": {"compute": gauge}})


ONE = case(seconds=five(1))


@pytest.mark.parametrize(
    ("a", "b", "told"),
    [
        (gauged(1, 1), gauged(1.98, 1.5), "1.98x the time, which is over 1.20x, and the machine's speed changed"),
        (case(seconds=timing(1)), case(seconds=timing(1.25)), "too noisy to rule out a regression"),
        (ONE, case(seconds=timing(0.9, 1.3, 2.2)), "too noisy to rule out a regression"),
        (ONE, case(seconds=timing(9.8, 9.8, mode="kernel")), "kernel mode against operator mode"),
        (ONE, case(seconds=timing(0.5, 0.5, mode="kernel")), "kernel mode against operator mode"),
        (ONE, case(status="skipped", reason="no kernel"), "skipped: no kernel"),
        (ONE, case(), "not timed"),
        (ONE, case(seconds=five(0.01), role="stand_in"), "no such measured case"),
        (ONE, case(seconds=five(0.9), work={"batch": 2}), "batch 4 -> 2"),
        (ONE, case(seconds=five(0.9), work={"step": "forward"}), "step train -> forward"),
        (ONE | {"peak_memory": 19 * MIB}, ONE | {"peak_memory": 322 * MIB}, "rose from 19.0 MiB to 322 MiB"),
        (ONE | {"peak_memory": 100 * MIB}, ONE | {"peak_memory": 111 * MIB}, "peak memory rose"),
        (ONE | {"metrics": ["peak_memory"]}, ONE | {"peak_memory": 322 * MIB}, "from too little to measure"),
        (ONE | {"peak_memory": 19 * MIB}, ONE | {"metrics": ["latency"]}, "add peak_memory to benchmark.metrics"),
    ],
)
def test_it_fails_with_the_reason(stored, reasons, a, b, told):
    assert told in reasons(stored(a, kind="cpu"), stored(b, kind="cpu"))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (case(seconds=timing(1)), case(seconds=timing(1.19))),
        (ONE, case(seconds=five(0.5), work={"dtype": "fp8", "a new field": 1})),
        (ONE | {"peak_memory": 100 * MIB}, ONE | {"peak_memory": 110 * MIB}),
        (ONE | {"peak_memory": 100 * MIB}, ONE | {"peak_memory": 10 * MIB}),
        (ONE | {"peak_memory": MIB // 8}, ONE | {"peak_memory": MIB}),
        (ONE | {"peak_memory": MIB // 8}, ONE | {"peak_memory": None, "metrics": ["peak_memory"]}),
        (ONE | {"metrics": ["latency"]}, ONE | {"peak_memory": 100 * MIB}),
    ],
)
def test_it_passes(stored, reasons, a, b):
    assert reasons(stored(a, kind="cpu"), stored(b, kind="cpu")) == ""


def test_an_accelerators_memory_is_exact(stored, reasons):
    a, b = (stored(ONE | {"peak_memory": peak}) for peak in (1000 * 1024, 1101 * 1024))
    assert "peak memory rose" in reasons(a, b)
    assert reasons(a, b, "--memory-rise", 0.2) == ""


def test_a_least_effect_over_a_fifth_raises_the_limit(stored, reasons):
    a, b = stored(gauged(1, 1)), stored(gauged(1.4, 1.3))
    assert (bool(reasons(a, b)), reasons(a, b, "--least-effect", 0.5)) == (True, "")


def test_missing_work_fails_and_new_work_does_not(stored, reasons, tmp_path):
    mm, add = (operator(op, 1, five(1)) for op in ("mm", "add"))
    both, one = stored(mm, add), stored(mm)
    assert ("no such measured case" in reasons(both, one), reasons(one, both)) == (True, "")
    assert "no such measured case" in reasons(both, both, one)
    whole, part = (write_sweep(tmp_path / str(n), {"seed": list(range(n))}, lambda _: [mm]) for n in (3, 1))
    assert (reasons(whole, part).count("no such run"), reasons(part, whole)) == (2, "")


@pytest.mark.parametrize("status", ["running", "interrupted", "timeout", "crashed", "failed"])
def test_a_run_that_did_not_finish_fails_though_it_has_times(stored, reasons, status):
    assert f"the run ended as {status}" in reasons(stored(ONE), stored(ONE, status=status))


def test_a_case_that_fails_on_both_sides_is_no_regression(stored, reasons):
    run = stored(operator("mm", 1, five(1)), operator("add", 1, None, status="failed", reason="x"), status="failed")
    assert reasons(run, run) == ""


@pytest.mark.parametrize("form", ["table", "markdown", "html", "json", "csv"])
def test_every_format_shows_peak_memory_and_why_the_gate_fails(stored, capsys, tmp_path, form):
    a, b = (stored(ONE | {"peak_memory": peak * MIB}) for peak in (19, 322))
    assert main(["compare", str(a), str(b), f"--format={form}"]) == 0
    shown = capsys.readouterr().out
    if form in ("json", "csv"):
        (row,) = json.loads(shown)["pairs"] if form == "json" else csv.DictReader(io.StringIO(shown))
        assert (int(row["a_peak_memory"]), int(row["b_peak_memory"]), row["memory_verdict"]) == (
            19 * MIB,
            322 * MIB,
            "more",
        )
    else:
        assert all(words in shown for words in ("Peak memory", "19.0 MiB", "322 MiB", "16.947"))
    file = tmp_path / "out"
    assert main(["compare", str(a), str(b), f"--format={form}", "--fail-on-regression", "-o", str(file)]) == 1
    assert all("peak memory rose from 19.0 MiB" in words for words in (file.read_text(), capsys.readouterr().err))


def test_the_peak_of_repeats_is_their_median():
    repeats = [record(case(peak_memory=peak)) for peak in (90, 10, 12)]
    assert merge_repeats(repeats).cases[0].peak_memory == 12


def simulated_failures(chance, kind, noise, processes, cases, slowed=()):
    """Each process has its own level for each case, and a CPU's small peaks wander by a MiB."""

    def side(factors):
        levels = np.exp(chance.normal(0, noise, (cases, processes)))
        levels[: len(factors)] *= np.array(factors).reshape(-1, 1)
        peaks = 2 * MIB + (kind == "cpu") * chance.integers(MIB, size=cases)
        timed = [operator("mm", n, timing(*levels[n]), peak_memory=int(peaks[n])) for n in range(cases)]
        return Side("side", [StoredRun(object(), record=record(*timed, kind=kind), result={})])

    return gate_failures(compare([side(()), side(slowed)], Rule()))


@pytest.mark.parametrize(("kind", "noise"), [("accelerator", 0.04), ("cpu", 0.07)])
@pytest.mark.parametrize("processes", [1, 5])
@pytest.mark.parametrize(("cases", "trials"), [(1, 1000), (12, 400), (100, 150)])
def test_identical_runs_pass_95_times_in_100(kind, noise, processes, cases, trials):
    chance = np.random.default_rng(0)
    assert np.mean([not simulated_failures(chance, kind, noise, processes, cases) for _ in range(trials)]) >= 0.95


@pytest.mark.parametrize(
    ("noise", "slowed"), [(0.005, [1.25]), (0.07, [2]), (0.07, [1.3] * 100), (0.005, np.linspace(0.3, 1.5, 100))]
)
def test_a_suite_does_not_hide_a_slow_case(noise, slowed):
    chance = np.random.default_rng(1)
    assert all(simulated_failures(chance, "cpu", noise, 1, 100, slowed) for _ in range(20))
