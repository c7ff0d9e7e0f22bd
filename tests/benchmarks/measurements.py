"""Our own measurements, in measured/. Its README says how they were taken."""

import csv
import gzip
import json
from collections import Counter
from dataclasses import astuple
from functools import cache
from pathlib import Path

from runner.config.composer import Composer
from runner.predict import kernels
from runner.predict.samples import HostSample, Sample, Samples
from runner.results.presets import spelling

FOLDER = Path(__file__).with_name("measured")


@cache
def every_preset():
    return Composer(None).presets


def preset(name):
    return next(each for each in every_preset() if spelling(each.name) == spelling(name))


def steps():
    with (FOLDER / "steps.csv").open() as file:
        return [row | {key: float(row[key]) for key in ("seconds", "allocated")} for row in csv.DictReader(file)]


def quantised_decode_steps():
    """The overrides and the seconds of each."""
    step = ["workload=llama_8b", "workload.step=decode", "workload.seq=1024"]
    with (FOLDER / "quantised_decode.csv").open() as file:
        for row in csv.DictReader(file):
            yield [*step, f"dtype={row['dtype']}", f"workload.batch={row['batch']}"], float(row["seconds"])


def save_samples(soc, samples, profiles):
    """`profiles` has, for each step, the calls of one step and their times at the clock that the step held."""

    def plain(sample):
        work = [[count, type(kernel).__name__, *astuple(kernel)] for kernel, count in sample.kernels.items()]
        return [float(f"{sample.seconds:.4g}"), sample.weight, work]

    content = {
        "calls": list(map(plain, samples.calls)),
        "loops": list(map(plain, samples.loops)),
        "host": [[float(f"{each.seconds:.4g}"), each.in_training, list(each.calls.items())] for each in samples.host],
        "profiles": {name: list(map(plain, calls)) for name, calls in profiles.items()},
    }
    (FOLDER / f"{soc}.json.gz").write_bytes(gzip.compress(json.dumps(content).encode(), mtime=0))


def load_samples(soc):
    """In a profile, a sample's weight is how often the step makes that call."""

    def kernel(name, *fields):
        return getattr(kernels, name)(*(tuple(each) if isinstance(each, list) else each for each in fields))

    def samples(rows):
        return [Sample(Counter({kernel(*fields): n for n, *fields in work}), *figures) for *figures, work in rows]

    content = json.loads(gzip.decompress((FOLDER / f"{soc}.json.gz").read_bytes()))
    host = [HostSample(Counter({tuple(key): n for key, n in calls}), *rest) for *rest, calls in content["host"]]
    profiles = {name: samples(rows) for name, rows in content["profiles"].items()}
    return Samples(samples(content["calls"]), samples(content["loops"]), host), profiles
