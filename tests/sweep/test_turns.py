"""Points that take their repeats in turn. The step writes down who runs, so no test depends on a time."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import groupby
from pathlib import Path

import psutil

from runner.isolation.turns import Circle
from tests.isolation.test_workers import wait_for

SWEEP = ("-m", "device=cpu", "dtype=fp32", "workload=callable", f"workload.target={__name__}:signing")
SWEEP += ("pipeline=[workload,benchmark]", "benchmark.warmup=1", "benchmark.profile=false", "repeats=3")
SWEEP += ("benchmark.metrics=[latency]",)


def signing(device, dtype, name, log):
    import torch

    calls = []

    def step(x):
        calls.append(name)
        with Path(log).open("a") as file:
            print(name, os.getpid(), file=file)
        if name == "dies" and len(calls) == 8:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.031)  # Over a turn.
        return x + 1

    return step, (torch.zeros(2),)


def signed(log):
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


def test_points_sample_in_turn_and_compare_pairs_them(run_command, tmp_path):
    log = tmp_path / "log"
    outcome = run_command(
        *SWEEP, "benchmark.iters=4", f"workload.arguments.log={log}", "workload.arguments.name=a,dies,b"
    )
    points = json.loads((outcome.folder / "summary.json").read_text())["points"]
    assert [point["status"] for point in points] == ["ok", "crashed", "ok"], outcome.output
    runs = [json.loads((outcome.folder / points[at]["folder"] / "result.json").read_text()) for at in (0, 2)]
    a, b = (run["cases"][0]["seconds"]["repeats"] for run in runs)
    assert [each["turns"] for each in (*a, *b)] == [[1] * 4] * 6
    assert [each["meeting"] for each in a] == [each["meeting"] for each in b]
    assert len({each["meeting"] for each in a}) == 3
    # The second repeat goes backwards: each warms up, takes four turns, and ends with its check.
    second = list(dict.fromkeys(each for each in signed(log) if each[0] != "dies"))[2:4]
    assert "".join(name for (name, _), _ in groupby(each for each in signed(log) if each in second)) == "ba" * 6
    compared = run_command("compare", *(outcome.folder / points[at]["folder"] for at in (0, 2)), "--json")
    assert json.loads(compared.output)["pairs"][0]["paired_processes"] == 3


def test_ctrl_c_ends_the_processes_that_wait_for_their_turn(tmp_path):
    log, folder = tmp_path / "log", tmp_path / "sweep"
    settings = ("benchmark.iters=5000", f"workload.arguments.log={log}", "workload.arguments.name=a,b")
    command = subprocess.Popen([sys.executable, "-m", "runner", *SWEEP, *settings, f"hydra.sweep.dir={folder}"])
    wait_for(lambda: len(list(groupby(signed(log)))) > 4 or command.poll() is not None)
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130
    assert [point["status"] for point in json.loads((folder / "summary.json").read_text())["points"]] == [
        "interrupted"
    ] * 2
    assert not any(psutil.pid_exists(int(pid)) for _, pid in set(signed(log)))


def order_of(shares, repeats=2):
    """Each run does what a worker would: it starts, meets the others, and takes two turns. None cannot meet."""
    circle, order = Circle(), []

    def run(name, seat, share):
        for repeat in range(repeats):
            seat.before_repeat(repeat)
            order.append(name.upper())
            if share is not None and seat.pass_turn("meet", share):
                for wish in ("sample", "finish"):
                    order.append(name)
                    seat.pass_turn(wish, share)
        circle.leave(seat)

    threads = [threading.Thread(target=run, args=(name, circle.join(), share)) for name, share in shares.items()]
    for thread in threads:
        thread.start()
    circle.open()
    for thread in threads:
        thread.join(30)
    return "".join(order)


def test_processes_that_cannot_meet_take_whole_repeats_in_turn():
    assert order_of(dict.fromkeys("abc"), repeats=3) == "ABCCBAABC"


def test_no_process_starts_while_those_that_wait_hold_a_tenth_of_the_memory():
    assert order_of({"a": 0.01, "b": 0.01, "c": 0.01}, repeats=1) == "ABCabcabc"
    assert order_of({"a": 0.06, "b": 0.06, "c": 0.5, "d": 0.01}, repeats=1) == "ABababCD"
