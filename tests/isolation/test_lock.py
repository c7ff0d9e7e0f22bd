import subprocess
import sys
import threading
import time

import pytest

from runner.__main__ import main
from runner.devices.lock import timing_lock
from tests.sample_code import LINEAR, QUICK

TIMEOUT = 6


def test_one_holder_at_a_time_on_a_device(tmp_path, monkeypatch):
    monkeypatch.setenv("MFU_RUNNER_LOCK_DIR", str(tmp_path))
    events, is_waiting = [], threading.Event()

    def second():
        with timing_lock("chip-0", lambda _: is_waiting.set()):
            events.append("second")

    with timing_lock("chip-0", print), timing_lock("chip-1", events.append):
        thread = threading.Thread(target=second)
        thread.start()
        assert is_waiting.wait(30)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0,1")])
def test_a_wait_is_said_and_does_not_count_against_the_timeout(tmp_path, monkeypatch, sweep):
    monkeypatch.setenv("MFU_RUNNER_LOCK_DIR", str(tmp_path))
    settings = ("device=cpu", *LINEAR, *QUICK, "pipeline=[workload,benchmark]", f"timeout={TIMEOUT}")
    with timing_lock("cpu", print):
        command = [sys.executable, "-m", "runner", *sweep, *settings]
        process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        assert any("waiting for another run" in line for line in process.stderr)
        time.sleep(TIMEOUT + 1)
    process.communicate(timeout=120)
    assert process.returncode == 0


@pytest.mark.parametrize("typed", ["seed=0", "-m seed=0,1"])
def test_a_missing_lock_folder_is_named_before_anything_runs(tmp_path, monkeypatch, capsys, typed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MFU_RUNNER_LOCK_DIR", "absent")
    assert main(typed.split()) == 2
    assert "MFU_RUNNER_LOCK_DIR=absent is not a folder" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
