import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import time

import pytest

from runner.pipeline.executor import on_signals
from runner.scratch import keep_for_a_while, scratch_folder
from tests.isolation.test_workers import BASE, wait_for

OWNER = """
import sys
from runner.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "file").touch()
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def another_run():
    with scratch_folder():
        pass


def test_a_folder_is_removed_once_its_owner_is_dead_and_no_sooner(temporary):
    (temporary / "mfu-runner-notes").mkdir()
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        folder = temporary / owner.stdout.readline().decode().strip()
        another_run()
        assert (folder / "file").exists()
        owner.kill()
    assert folder.exists()
    another_run()
    assert [path.name for path in temporary.iterdir()] == ["mfu-runner-notes"]


def test_a_kept_folder_lasts_a_week(temporary):
    with scratch_folder() as folder:
        kept = keep_for_a_while(folder)
    for days, exists in ((6, True), (8, False)):
        os.utime(kept, (0, time.time() - days * 86_400))
        another_run()
        assert kept.exists() is exists


def test_closing_the_terminal_unwinds_the_run(tmp_path, temporary):
    terminal, theirs = pty.openpty()
    settings = [*BASE, "probe.then=hang", f"hydra.run.dir={tmp_path}/run", f"probe.marker={tmp_path}/pids"]
    command = subprocess.Popen([sys.executable, "-m", "runner", *settings], cwd=tmp_path, stdout=theirs, stderr=theirs)
    os.close(theirs)
    while not (tmp_path / "pids").exists():
        os.read(terminal, 4096)
    assert list(temporary.glob("mfu-runner-*"))
    os.close(terminal)
    for _ in ("the shell", "the kernel"):
        command.send_signal(signal.SIGHUP)
        time.sleep(0.01)
    wait_for(lambda: command.poll() is not None, seconds=60)
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (command.returncode, result["status"], result["teardown"]["clean"]) == (130, "interrupted", True)
    assert not list(temporary.glob("mfu-runner-*"))


def test_under_nohup_a_hangup_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with on_signals(print):
            assert (signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGTERM)) == (signal.SIG_IGN, print)
    finally:
        signal.signal(signal.SIGHUP, before)
