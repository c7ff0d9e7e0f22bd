"""Examine the device in another process, so that a crash or a hang in a driver is a diagnosis like any other."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from runner.devices.base import Device
from runner.devices.detect import find_kind
from runner.errors import describe
from runner.results.presets import Preset
from runner.scratch import scratch_folder
from runner.verbs.doctor.ascend import QUICK_COMPILE
from runner.verbs.doctor.diagnosis import Diagnosis

DETECTION = "device"
LINES_OF_OUTPUT = 15
# Only some releases of torch_npu can be kept from building every tiling of a kernel.
TIMES_AS_LONG = {"compiling": 5}


def examine(kind: str, presets: list[Preset], *, self_test: bool, patience: float) -> Iterator[Diagnosis]:
    """After a crash, a new process goes on with the checks that are left."""
    done: set[str] = set()
    with scratch_folder() as scratch:
        while True:
            receiver, sender = multiprocessing.Pipe(duplex=False)
            arguments = (sender, kind, presets, self_test, done, str(scratch))
            child = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
            child.start()
            sender.close()
            subject = DETECTION
            try:
                while receiver.poll(limit := patience * TIMES_AS_LONG.get(subject, 1)):
                    message = receiver.recv()
                    if message is None:
                        return
                    if isinstance(message, str):
                        subject = message
                    elif message.subject not in done:
                        done.add(message.subject)
                        yield message
                cause = f"No answer in {limit:g} s."
            except EOFError:
                child.join(5)
                cause = f"The process died with status {child.exitcode}."
            finally:
                kill_tree(child.pid)
                child.join()
            done.add(subject)
            yield Diagnosis(subject, "\n".join([cause, *_last_lines(Path(scratch, "output"))]), "FAIL")
            if subject == DETECTION:
                return


def kill_tree(pid: int | None) -> None:
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        for process in (*child.children(recursive=True), child):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _last_lines(output: Path) -> list[str]:
    return output.read_text(errors="replace").splitlines()[-LINES_OF_OUTPUT:] if output.exists() else []


def _work(parent: Connection, kind: str, presets: list[Preset], self_test: bool, done: set[str], scratch: str) -> None:
    """Sends the name of each check as it starts, then its diagnosis; None at the end."""
    with Path(scratch, "output").open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    # Compilers and profilers leave files in the current folder.
    os.chdir(scratch)
    os.environ.update(QUICK_COMPILE | os.environ)
    try:
        found = find_kind(kind)
        device = found(0)
        device.activate()
        details = ", ".join(f"{key} {value}" for key, value in device.properties().items() if value is not None)
        parent.send(Diagnosis(DETECTION, f"{found.count()} x {device.name} ({device.kind})\n{details}"))
        parent.send(_preset(device, presets))
    except Exception as error:
        parent.send(Diagnosis(DETECTION, describe(error), "FAIL"))
    else:
        if self_test:
            _test(parent, device, done)
    parent.send(None)


def _preset(device: Device, presets: list[Preset]) -> Diagnosis:
    preset = device.match(presets)
    if preset is None or not preset.peak:
        known = f"{preset.name} has no peak" if preset else f"No preset has '{device.name}' in its device_names"
        return Diagnosis("preset", f"{known}, so there is no MFU. One YAML file adds it: see docs/presets.md.", "note")
    peaks = ", ".join(f"{dtype} {figure.value / 1e12:.1f}" for dtype, figure in preset.peak.items())
    return Diagnosis("preset", f"{preset.name}; peak TFLOP/s: {peaks}")


def _test(parent: Connection, device: Device, done: set[str]) -> None:
    from runner.verbs.doctor.self_test import checks_for

    for check in checks_for(device):
        if check.__name__ not in done:
            parent.send(check.__name__)
            started = time.perf_counter()
            try:
                parent.send(Diagnosis(check.__name__, f"{check(device)} ({time.perf_counter() - started:.1f} s)"))
            except Exception as error:
                lines = describe(error).splitlines()[:LINES_OF_OUTPUT]
                parent.send(Diagnosis(check.__name__, "\n".join(lines), "FAIL"))
