"""Prints the host's cost of the inductor stage and of reading the NPU profiler's files."""

import json
import statistics
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from runner.config.composer import Composer
from runner.config.plan import make_plan
from runner.devices.cpu import Cpu
from runner.pipeline import Run, Settings, UndoLog
from runner.profiles.ascend.folder import KERNELS, TRACE
from runner.profiles.npu import read_output
from runner.profiles.sources import Recorded


def cpu_seconds(work):
    def once():
        started = time.process_time()
        work()
        return time.process_time() - started

    return statistics.median(once() for _ in range(5))


def apply_and_undo(stage, folder):
    with UndoLog() as undo:
        stage.run(Run(Settings(), Cpu(), folder, undo), folder)


def write_profile(folder, kernels):
    starts = range(1_800_000_000_000_000, 1_800_000_000_000_000 + 10 * kernels, 10)
    rows = (f"aclnnMm_MatMulCommon_MatMulV2,{start}.125\t,2.5" for start in starts)
    (folder / KERNELS).write_text("\n".join(["Name,Start Time(us),Duration(us)", *rows]))
    events = [{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "tid": 1, "ts": str(at), "dur": 3.0} for at in starts]
    events += [{"ph": "s", "name": "torch_to_npu", "id": at * 1000 + 125, "tid": 1, "ts": str(at)} for at in starts]
    (folder / TRACE).write_text(json.dumps(events))


def costs(folder):
    composer = Composer()
    for profile in ("default", "ascend"):
        stage = make_plan(composer.settings_of(composer.compose([f"inductor={profile}"])), []).stages["inductor"]
        yield f"`inductor={profile}` on a CPU: apply and undo", partial(apply_and_undo, stage, folder)
    for kernels in (1_000, 100_000):
        write_profile(folder, kernels)
        yield f"read {kernels:,} kernels", partial(read_output, Recorded(), folder, name_operators=False)
        yield (
            f"read {kernels:,} kernels and their operators",
            partial(read_output, Recorded(), folder, name_operators=True),
        )


if __name__ == "__main__":
    print("| Work | Median of 5, ms |\n|---|--:|")
    with TemporaryDirectory() as scratch:
        for what, work in costs(Path(scratch)):
            print(f"| {what} | {cpu_seconds(work) * 1e3:,.1f} |")
