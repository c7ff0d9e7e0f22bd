"""Reading large traces. The peer needs a Python with ijson and traceinsight, which is HolisticTraceAnalysis.

Name that Python in HTA_PYTHON. The traces repeat one real step on an H100, and need 10 GB of temporary space.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.benchmarks.harness import Comparison
from tests.conftest import ROOT

REAL = ROOT.parent / "shared/data/traces/h100_qwen1.5-0.5b_forward.json.gz"
MOVES_WITH_THE_STEP = ("id", "correlation", "External id")
MICROSECONDS_A_STEP, IDS_A_STEP = 50_000, 1_000_000
# With its fastest parser. Its rounding of nanoseconds would fail an assertion of its own.
PEER = """
import os, sys
os.environ["HTA_DISABLE_NS_ROUNDING"] = "1"
from hta.common import trace_parser
from hta.trace_analysis import TraceAnalysis
trace_parser.set_default_trace_parsing_backend(trace_parser.ParserBackend.IJSON_BATCH_AND_COMPRESS)
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""


def write_trace(path, size):
    """As the profiler does, one event after another. It gives the number of steps."""
    real = json.loads(gzip.decompress(REAL.read_bytes()))
    events, moves = [event for event in real.pop("traceEvents") if event["ph"] != "M"], []

    def with_blanks(fields):
        for key, value in fields.items():
            if isinstance(value, dict):
                with_blanks(value)
            elif key == "ts" or (key in MOVES_WITH_THE_STEP and value):
                moves.append((value, MICROSECONDS_A_STEP if key == "ts" else IDS_A_STEP))
                fields[key] = "@time@" if key == "ts" else "@id@"
            elif key == "name" and value.startswith("ProfilerStep#"):
                moves.append((0, 1))
                fields[key] = "ProfilerStep#@step@"

    for event in events:
        with_blanks(event)
    text = ",\n".join(map(json.dumps, events)).replace("%", "%%")
    text = text.replace('"@time@"', "%.3f").replace('"@id@"', "%d").replace("@step@", "%d")
    path.parent.mkdir()
    steps = 0
    with path.open("w") as file:
        file.write(json.dumps({**real, "distributedInfo": {"rank": 0}})[:-1] + ', "traceEvents": [\n')
        while file.tell() < size:
            file.write(",\n" * bool(steps) + text % tuple(first + steps * stride for first, stride in moves))
            steps += 1
        file.write("]}")
    return steps


def cost_of(command):
    """CPU seconds of the command and its children, and the most memory that they held together."""
    before, most = os.times(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while True:
        try:
            family = [each.memory_full_info() for each in (process, *process.children(recursive=True))]
            # Strangers that share torch's libraries lower the PSS.
            most = max(most, sum(each.pss for each in family), *(each.rss for each in family))
            assert process.wait(0.2) == 0
            return sum(os.times()[2:4]) - sum(before[2:4]), most
        except (psutil.TimeoutExpired, psutil.NoSuchProcess):
            pass


def ours(trace, steps):
    folder = trace.parent.with_suffix(".out")
    cost = cost_of([sys.executable, "-m", "runner", "trace", trace, f"hydra.run.dir={folder}"])
    (case,) = json.loads((folder / "result.json").read_text())["cases"]
    assert case["seconds"]["count"] == steps
    assert len({step["flops"] for step in case["steps"]}) == 1
    return cost


def measure(device):
    if not REAL.exists():
        print(f"Left out: it needs {REAL}.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "middle", "rank0.json")
        seconds, memory = ours(trace, write_trace(trace, 500e6))
        if python := os.environ.get("HTA_PYTHON"):
            theirs, their_memory = cost_of([python, "-c", PEER, trace.parent])
            yield Comparison("a 500 MB trace, CPU time", seconds, theirs, "HolisticTraceAnalysis", target=4)
            yield Comparison("a 500 MB trace, memory", memory / 1e9, their_memory / 1e9, "HolisticTraceAnalysis", "GB")
        else:
            yield Comparison("a 500 MB trace, CPU time; set HTA_PYTHON for the peer", seconds)
        trace = Path(scratch, "large", "rank0.json")
        seconds, memory = ours(trace, write_trace(trace, 10e9))
        yield Comparison("a 10 GB trace, CPU time", seconds)
        yield Comparison("a 10 GB trace, memory of all processes", memory / 1e9, unit="GB", target=1)
