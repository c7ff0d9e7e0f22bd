"""A 100-point sweep on a real Slurm with two slots, against a job array that runs one point in each job."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.bench_sweep import FRESH, UNCOMPILED, call
from tests.benchmarks.harness import Comparison, seconds_of
from tests.sweep.slurm import cluster

POINTS = 100


def job_array(scratch, settings, variables):
    """Each job is one process with no server, which is the least that it can cost."""
    point = shlex.join([sys.executable, "-c", FRESH]) + " array/$SLURM_ARRAY_TASK_ID seed=$SLURM_ARRAY_TASK_ID "
    command = [
        "sbatch",
        "--quiet",
        f"--array=1-{POINTS}",
        "--output=/dev/null",
        f"--wrap={point}{shlex.join(settings)}",
    ]
    subprocess.run(command, cwd=scratch, env=variables, check=True)
    while subprocess.check_output(["squeue", "--noheader"], env=variables):
        time.sleep(1)


def measure(device):
    settings = [f"device={device}", *UNCOMPILED]
    with tempfile.TemporaryDirectory() as name, cluster() as slurm:
        scratch, variables = Path(name), os.environ | slurm | {"OMP_NUM_THREADS": "1"}
        sweep = ["-m", *settings, f"seed=range({POINTS})", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep"]
        ours = seconds_of(lambda: call("-m", "runner", *sweep, cwd=scratch, env=variables))
        peer = seconds_of(lambda: job_array(scratch, settings, variables))
        statuses = [json.loads(path.read_text())["status"] for path in scratch.glob("*/*/result.json")]
        assert statuses == ["ok"] * 2 * POINTS
    yield Comparison(f"{POINTS}-point sweep on Slurm", ours, peer, "a job for each point", target=3)
