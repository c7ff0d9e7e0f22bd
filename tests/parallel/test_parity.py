"""Each layout on four gloo ranks, against transformers' own model on one device."""

import json
import os
import subprocess
import sys

import pytest

from runner.layout import Layout
from tests.conftest import ROOT
from tests.parallel.ranks import MIXED, RANKS, TRIALS


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # The ranks fork, which a GPU that an import has touched does not survive.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "tests.parallel.ranks", folder], cwd=ROOT, env=env, check=True, timeout=900)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def test_each_layout_gives_the_loss_gradients_and_update_of_one_device(found):
    """One test, since each worker of xdist would start the ranks again."""
    for name, trial in TRIALS.items():
        for errors in (rank[name] for rank in found):
            assert "error" not in errors, f"{name}: {errors['error']}"
            # AdamW's step of 1e-5 is rounded to the precision of a weight.
            loss, gradients, update = (4e-3, 0.06, 0.15) if trial.dtype == MIXED else (1e-6, 2e-5, 1e-3)
            assert errors["loss"] < loss, (name, errors)
            assert max(errors["gradients"], errors["clipped"]) < gradients, (name, errors)
            assert errors["update"] < update, (name, errors)
            assert errors["batches"] == RANKS // Layout(RANKS, **trial.sizes).sequence_parts, name
            assert set(errors["dimensions"]) == set(trial.sizes) | (set() if trial.ddp else {"shards"}), name
            assert errors.get("compiled", False) == trial.compiled, name
