import json
from dataclasses import replace

import pytest

from runner.analysis.significance import Rule
from runner.analysis.trials import Trial, is_promising, is_unsettled, judge, larger_batch, left_to_the_user, next_to_try
from runner.errors import InputError
from runner.results.reader import open_stored
from runner.results.result import Finding
from runner.verbs import improve
from tests.results import samples
from tests.results.samples import compiled, five, profiled_case

FUSED = Finding("unfused_attention", "", seconds=0.1, fix=["workload.attention=sdpa"])


def stored(folder, case, **fields):
    with open_stored(samples.write_run(folder, case, **fields)) as opened:
        return opened.runs[0]


@pytest.mark.parametrize(
    ("seconds", "check", "verdict"),
    [
        (0.2, {"passed": True}, "faster"),
        (0.25, {"passed": True}, "same"),
        (0.3, {"passed": True}, "slower"),
        (0.2, {"passed": None}, "faster, but not checked against eager"),
        (0.2, {"passed": True, "conclusive": False}, "faster, but not checked against eager"),
    ],
)
def test_a_fix_is_kept_only_if_it_is_right_and_faster(tmp_path, seconds, check, verdict):
    best = stored(tmp_path / "best", profiled_case())
    tried = stored(tmp_path / "tried", profiled_case(seconds=five(seconds), compile=compiled(check=check)))
    trial = judge(FUSED, best, tried, Rule())
    assert (trial.verdict, trial.is_kept, trial.gain) == (verdict, verdict == "faster", pytest.approx(0.25 / seconds))


def test_a_trial_that_failed_says_why(tmp_path):
    failed = stored(
        tmp_path / "failed", profiled_case(seconds=five(0.2)), status="failed", error={"message": "No room"}
    )
    trial = judge(FUSED, stored(tmp_path / "best", profiled_case()), failed, Rule())
    assert (trial.verdict, trial.is_kept) == ("failed: No room", False)


def test_the_order_of_the_trials():
    result, tried = samples.record(profiled_case()), []
    fixes = {"dtype=amp_bf16": 9, "custom_ops=fused": 2, "pipeline=[workload,compile,benchmark]": 1, "a=b": 3}
    result.cases[0].findings = [replace(FUSED, fix=[fix], seconds=seconds) for fix, seconds in fixes.items()]
    while finding := next_to_try(result, tried):
        tried.append(Trial(finding, "same"))
    assert [trial.finding.seconds for trial in tried] == [1, 3, 2]
    assert [finding.fix for finding in left_to_the_user(result)] == [["dtype=amp_bf16"]]


def test_a_larger_batch_is_halved_until_it_is_the_runs_own():
    result, tried = samples.record(profiled_case(work={"kind": "hf"}), config={"workload": {"batch": 2}}), []
    while finding := larger_batch(result, tried, 12):
        tried.append(Trial(finding, "slower"))
    assert [trial.finding.fix for trial in tried] == [[f"workload.batch={size}"] for size in (12, 6, 3)]


@pytest.mark.parametrize(
    ("verdict", "gain", "is_right", "expected"),
    [
        ("inconclusive", 1.02, True, [True, True]),
        ("inconclusive", 0.9, True, [True, False]),
        ("slower", 0.5, True, [False, False]),
        ("inconclusive", 1.02, False, [False, False]),
    ],
)
def test_only_a_fix_that_may_gain_gets_its_repeats(verdict, gain, is_right, expected):
    first = Trial(FUSED, verdict, gain=gain, is_right=is_right)
    assert [is_promising(first, kind) for kind in ("cpu", "cuda")] == expected
    assert (is_unsettled(first), is_unsettled(replace(first, gain=1.2))) == (False, expected[0])


@pytest.mark.parametrize(
    ("facts", "words"), [({"work": {"kind": "script"}}, "is a script"), ({"profile": None}, "benchmark.profile=true")]
)
def test_what_cannot_be_improved(tmp_path, facts, words):
    with pytest.raises(InputError, match=words):
        improve.main([str(samples.write_run(tmp_path / "run", profiled_case(**facts)))])


def test_the_winner_runs_as_an_experiment(run_here, tmp_path, monkeypatch, capsys):
    """The finding and the verdict are given, since both follow from times."""
    settings = ["workload.attention=eager", "workload.config.num_hidden_layers=1", "benchmark.iters=2", "seed=7"]
    run = run_here(*settings, "dtype=fp32", "benchmark.warmup=0", "pipeline=[workload,benchmark]")
    run.case["findings"] = [{"cause": FUSED.cause, "message": "", "seconds": 1, "fix": FUSED.fix}]
    (run.folder / "result.json").write_text(json.dumps(run.result))
    monkeypatch.setattr(improve, "judge", lambda finding, *_: Trial(finding, "faster", True, 1.5, (1.4, 1.6), True))
    arguments = [str(run.folder), "-o", str(out := tmp_path / "out"), "--repeats=2", "--trials=1"]
    assert improve.main([*arguments, "benchmark.profile=false"]) == 0
    assert f"--config-dir {out} +experiment=improved" in capsys.readouterr().out
    assert "# workload.attention=sdpa: 1.50x (1.400 to 1.600)" in (out / improve.EXPERIMENT).read_text()
    tried, against = (json.loads(path.read_text()) for path in sorted(out.glob("1_*_*_*/result.json"), reverse=True))
    meetings = [[each["meeting"] for each in run["cases"][0]["seconds"]["repeats"]] for run in (tried, against)]
    assert (meetings[0], len(set(meetings[0])), against["config"]["workload"]["attention"]) == (meetings[1], 2, "eager")
    winner = tried["config"] | {"repeats": 1}
    assert (winner["workload"]["attention"], winner["seed"]) == ("sdpa", 7)
    assert run_here("+experiment=improved", config_dir=out).result["config"] == winner
    with pytest.raises(InputError, match="nothing is overwritten"):
        improve.main(arguments)
