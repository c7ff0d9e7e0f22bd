import json
from itertools import product

import pytest

from runner.__main__ import main
from runner.layout import Layout
from runner.predict.job import Job
from runner.predict.planning import Planner
from runner.predict.step import Predictor
from tests.predict.models import LLAMA, hf, preset

WIDE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 2}
SETTINGS = [f"workload.config.{key}={value}" for key, value in WIDE.items()]
SETTINGS += ["workload.config.num_hidden_layers=8", "workload.seq=2048", "soc=910b4", "pipeline=[workload,predict]"]


def test_the_search_finds_what_trying_everything_does():
    chips, global_batch, soc, best = 4, 8, preset("910b4"), []
    predictors = {each: Predictor(hf(config=LLAMA | WIDE, seq=2048, checkpointing=each), soc) for each in (False, True)}
    (found,) = Planner(predictors, soc, Job()).best(chips, global_batch, 1)
    for predictor in predictors.values():
        with predictor:
            for tensor, batch, pipeline, replicas in product((1, 2), (1, 2, 4, 8), (1, 2, 4), (1, 2, 4)):
                accumulation, left = divmod(global_batch * tensor * pipeline, batch * chips)
                if not (left or chips % (tensor * pipeline * replicas)):
                    layout = Layout(chips, replicas, tensor=tensor, pipeline=pipeline)
                    best.append(predictor.predict(Job(layout, batch=batch, accumulation=accumulation)))
    assert {each.fits for each in best} == {True, False}
    assert found.seconds == min(each.seconds for each in best if each.fits)


def test_the_first_is_written_as_an_experiment_that_predicts_the_same(run_here, tmp_path, capsys):
    folder = tmp_path / "plan"
    options = ["--global-batch", "8", "--tokens", "2B", "-o", str(folder), "distributed.pipeline=1"]
    assert main(["plan", *SETTINGS, "predict.chips=4", "workload.checkpointing=true", *options]) == 0
    assert "PREDICTED on 4 x 910B4 with a global batch of 8, not measured" in capsys.readouterr().out
    rows = json.loads((folder / "plan.json").read_text())
    seconds = [row["prediction"]["seconds"] for row in rows]
    assert seconds == sorted(seconds)
    assert all(row["prediction"]["fits"] and "distributed.pipeline=1" in row["overrides"] for row in rows)
    assert rows[0]["days"] == pytest.approx(2e9 / (8 * 2048) * seconds[0] / 86_400)
    again = run_here("+experiment=planned", config_dir=folder).case["prediction"]
    for name in ("seconds", "mfu", "peak_memory", "tokens"):
        assert again[name] == pytest.approx(rows[0]["prediction"][name], rel=1e-3)
    assert main(["plan", *SETTINGS, "predict.chips=4", *options]) == 2
    assert "is not empty" in capsys.readouterr().err


def test_where_nothing_fits_it_says_how_many_chips_would(tmp_path, capsys):
    """6.8 billion weights take 8 bytes each: 51 GiB, where a chip has 32 and must keep some free."""
    assert main(["plan", *SETTINGS, "predict.chips=1", "workload.checkpointing=true", "-o", str(tmp_path)]) == 1
    assert "It would fit on 4 chips" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [("soc=910b2", "predict.chips=64"), ("soc=h200 predict.chips=2 workload.step=decode", "For a decode step")],
)
def test_a_plan_that_makes_no_sense_is_refused(capsys, settings, message):
    assert main(["plan", *settings.split()]) == 2
    assert message in capsys.readouterr().err
