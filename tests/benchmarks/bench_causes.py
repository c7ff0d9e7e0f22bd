"""Each cause planted in a real model at two sizes, beside a healthy twin. It needs an idle machine."""

import io
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

from tests.analysis import planted
from tests.benchmarks.harness import Comparison

WIDTHS = {"cpu": (256, 384), "cuda": (2048, 4096), "npu": (2048, 4096)}


def measure(device):
    not_first, false_alarms = [], []
    for cause in planted.ON_ANY_DEVICE + (planted.ON_AN_ACCELERATOR if device != "cpu" else ()):
        for width in WIDTHS[device]:
            with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
                jobs = enumerate(planted.twins(cause, width, slow_seconds=0.2))
                sick, healthy = (planted.measure(job, device, Path(folder, str(number))) for number, job in jobs)
            first = sick["findings"][0]["cause"]
            not_first.append(first != cause)
            false_alarms.append(any(each["cause"] == cause for each in healthy["findings"]))
            saved = sick["seconds"]["median"] - healthy["seconds"]["median"]
            told = next((each["seconds"] or 0 for each in sick["findings"] if each["cause"] == cause), 0)
            what = f"{cause} at {width}: {1000 * told:.3g} ms told, {1000 * saved:.3g} saved, {first} first"
            yield Comparison(what, 100 * abs(told - saved) / abs(saved), unit="% off", target=25)
    yield Comparison("the planted cause is not first", 100 * sum(not_first) / len(not_first), unit="%", target=5)
    yield Comparison("healthy twins that get the finding", sum(false_alarms), unit="", target=0)
