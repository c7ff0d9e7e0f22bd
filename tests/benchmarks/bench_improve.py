"""`improve` against `+experiment=tune`, each with an empty compile cache. On a chip it takes most of an hour."""

import json
import subprocess
import tempfile
from pathlib import Path

from tests.benchmarks.bench_results import command, run
from tests.benchmarks.harness import Comparison, seconds_of

FIRST_POINT = ("workload.batch=4", "workload.step=train")
LARGEST_BATCH = 8
"""That of the search's grid."""


def measure(device):
    model = ("workload=tiny", "dtype=fp32") if device == "cpu" else ("workload=llama_1b", "dtype=bf16")
    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), (*model, f"device={device}")
        tuning = ("+experiment=tune", *settings, f"compile.cache_dir={folder}/a", f"hydra.sweep.dir={folder}/tune")
        tuned = seconds_of(lambda: run(*tuning))
        run(*settings, *FIRST_POINT, f"compile.cache_dir={folder}/b", f"hydra.run.dir={folder}/run")
        improving = ("improve", folder / "run", "-o", folder / "improve", f"--largest-batch={LARGEST_BATCH}")
        yield Comparison("improve a run", seconds_of(lambda: run(*improving)), tuned, "+experiment=tune", target=4)
        yield Comparison("its tokens/s fall short of the search's by", shortfall(folder), unit="%", target=3)


def shortfall(folder):
    """The two winners take turns in one sweep."""
    (winners := folder / "winners/experiment").mkdir(parents=True)
    for path in (folder / "tune/experiment/tuned.yaml", folder / "improve/experiment/improved.yaml"):
        (winners / path.name).write_text(path.read_text())
    run(
        "-m",
        "--config-dir",
        winners.parent,
        "+experiment=tuned,improved",
        "repeats=5",
        f"hydra.sweep.dir={folder}/both",
    )
    compared = subprocess.check_output(command("compare", *sorted(folder.glob("both/[01]_*")), "--json"))
    return 100 * (1 - json.loads(compared)["pairs"][0]["throughput_ratio"])
