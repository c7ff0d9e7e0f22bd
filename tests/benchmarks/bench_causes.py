"""Each cause planted in a real model at two sizes, beside a healthy twin. It needs an idle machine."""

import io
import tempfile
from contextlib import redirect_stderr
from functools import cache
from pathlib import Path

from tests.analysis import planted
from tests.benchmarks.harness import Comparison

# Widths, and their batch sizes.
SIZES = {"cpu": {256: 4, 384: 4}, "cuda": {2048: 16, 4096: 4}, "npu": {2048: 16, 4096: 4}}


@cache
def case_of(job, device):
    """Several causes share a twin."""
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        return planted.measure(job, device, Path(folder, "run"))


def measure(device):
    not_first, false_alarms = [], []
    for cause in planted.ON_ANY_DEVICE + (planted.ON_AN_ACCELERATOR if device != "cpu" else ()):
        for width, batch in SIZES[device].items():
            usual = case_of(planted.twins("input_wait", width, batch=batch)[1], device)["seconds"]["median"]
            sick, healthy = (case_of(job, device) for job in planted.twins(cause, width, usual, batch))
            first = sick["findings"][0]["cause"]
            not_first.append(first != cause)
            false_alarms.append(any(each["cause"] == cause for each in healthy["findings"]))
            saved = sick["seconds"]["median"] - healthy["seconds"]["median"]
            told = next((each["seconds"] or 0 for each in sick["findings"] if each["cause"] == cause), 0)
            what = f"{cause} at {width}: {1000 * told:.3g} ms told, {1000 * saved:.3g} saved, {first} first"
            what += ", and in its twin" * false_alarms[-1]
            yield Comparison(what, 100 * abs(told - saved) / abs(saved), unit="% off", target=25)
    yield Comparison("the planted cause is not first", 100 * sum(not_first) / len(not_first), unit="%", target=5)
    yield Comparison("healthy twins that get the finding", sum(false_alarms), unit="", target=0)
