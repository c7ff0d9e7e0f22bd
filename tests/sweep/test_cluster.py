import json
import signal
import subprocess
import sys

import psutil
import pytest

from runner.isolation.launchers import Launched
from tests.isolation.test_ranks import TIMED, check_two_ranks
from tests.isolation.test_workers import wait_for
from tests.sample_code import LINEAR
from tests.sweep import slurm as real_slurm
from tests.sweep.test_sweeps import points_of, results_of

GATED = ("-m", "device=cpu", *LINEAR, "+gate._target_=tests.sweep.gate.Gate", "pipeline=[workload,gate]")
TWO_RANKS = ("device=cpu", *LINEAR, *TIMED, "workload.step=train", "distributed.strategy=ddp")
TWO_RANKS += ("pipeline=[workload,flops,benchmark]",)
SLURM, LOCAL = "hydra/launcher=submitit_slurm", "hydra/launcher=submitit_local"
ONE_JOB = "hydra.launcher.array_parallelism=1"


@pytest.fixture(scope="module")
def variables():
    if reason := real_slurm.why_absent():
        pytest.skip(reason)
    with real_slurm.cluster() as variables:
        yield variables


@pytest.fixture
def slurm(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    subprocess.run(["scancel", "--partition=all"], check=True)


class Submitter:
    def __init__(self, home):
        self.home, self.folder = home, home / "sweep"

    def start(self, *arguments):
        where = [] if arguments[0] == "resume" else [f"hydra.sweep.dir={self.folder}"]
        command = [sys.executable, "-m", "runner", *arguments, *where]
        with (self.home / "output").open("w") as output:
            self.process = subprocess.Popen(command, cwd=self.home, stdout=output, stderr=output)

    @property
    def output(self):
        return (self.home / "output").read_text()

    @property
    def starts(self):
        lines = (self.home / "starts").read_text().splitlines() if (self.home / "starts").exists() else []
        return [(int(point), job) for point, job in map(str.split, lines)]

    def job_of(self, point, starts=1):
        def jobs():
            assert self.process.poll() is None, self.output
            return [job for started, job in self.starts if started == point]

        wait_for(lambda: len(jobs()) >= starts)
        return jobs()[-1]

    def finish(self):
        """The exit status, and that of each point."""
        (self.home / "open").touch()
        self.process.wait(300)
        assert "Traceback" not in self.output
        return self.process.returncode, [point["status"] for point in points_of(self.folder)]


@pytest.fixture
def submitter(tmp_path):
    yield (submitter := Submitter(tmp_path))
    (tmp_path / "open").touch()
    submitter.process.kill()


def task_of(local_job):
    return psutil.Process(int(local_job)).children()[0]


def test_one_lost_job_costs_one_point(submitter):
    submitter.start(*GATED, LOCAL, "gate.point=0,1,2,3", "gate.held=[0,1]")
    lost, _ = submitter.job_of(0), submitter.job_of(1)
    task_of(lost).kill()
    submitter.job_of(3)
    assert submitter.finish() == (1, ["crashed", "ok", "ok", "ok"])
    assert f"Job {lost} ended in the middle" in submitter.output
    assert sorted(point for point, _ in submitter.starts) == [0, 1, 2, 3]


def test_a_preempted_local_job_runs_its_point_again(submitter):
    submitter.start(*GATED, LOCAL, "gate.point=0", "gate.held=[0]")
    task_of(job := submitter.job_of(0)).send_signal(signal.SIGUSR2)
    assert submitter.job_of(0, starts=2) == job
    assert submitter.finish() == (0, ["ok"])
    assert len(list(submitter.folder.glob(".unfinished/*/result.json"))) == 1


def test_a_job_runs_many_points_from_one_server_and_survives_preemption(slurm, submitter):
    submitter.start(*GATED, SLURM, ONE_JOB, "gate.point=0,1,2,3", "gate.held=[1]")
    subprocess.run(["scancel", "--signal=USR2", job := submitter.job_of(1)], check=True)
    submitter.job_of(1, starts=2)
    assert submitter.finish() == (0, ["ok"] * 4)
    assert submitter.starts == [(point, job) for point in (0, 1, 1, 2, 3)]
    assert len({result["stages"][1]["facts"]["server"] for result in results_of(submitter.folder)[1:]}) == 1


def test_a_point_is_blamed_for_a_time_limit_only_if_it_had_the_whole_of_it(slurm, submitter):
    # Under 10 minutes, submitit takes Slurm's warning signal for the time limit, and not for pre-emption.
    submitter.start(*GATED, SLURM, ONE_JOB, "hydra.launcher.timeout_min=9", "gate.point=0,1,2", "gate.held=[1]")
    for starts in (1, 2):
        subprocess.run(["scancel", "--signal=USR2", submitter.job_of(1, starts)], check=True)
    wait_for(lambda: submitter.process.poll() is not None)
    assert submitter.finish() == (1, ["ok", "crashed", "ok"])
    assert "a higher hydra.launcher.timeout_min" in submitter.output
    submitter.start("resume", submitter.folder, "hydra.launcher.timeout_min=30")
    assert submitter.finish() == (0, ["ok"] * 3)
    assert [point for point, _ in submitter.starts] == [0, 1, 1, 2, 1]


def test_resume_adopts_a_running_job_and_repeats_only_the_cancelled_point(slurm, submitter):
    submitter.start(*GATED, SLURM, "hydra.launcher.array_parallelism=2", "gate.point=0,1,2", "gate.held=[0,1]")
    cancelled, _ = submitter.job_of(0), submitter.job_of(1)
    subprocess.run(["scancel", cancelled], check=True)
    wait_for(lambda: "gate.point=0: " in submitter.output)
    submitter.process.kill()
    submitter.start("resume", submitter.folder)
    submitter.job_of(0, starts=2)
    assert submitter.finish() == (0, ["ok"] * 3)
    assert sorted(point for point, _ in submitter.starts) == [0, 0, 1, 2]


def test_ctrl_c_cancels_the_jobs(slurm, submitter):
    submitter.start(*GATED, SLURM, "gate.point=0,1,2", "gate.held=[0,1,2]")
    submitter.job_of(0)
    submitter.process.send_signal(signal.SIGINT)
    assert submitter.process.wait(60) == 130
    wait_for(lambda: not subprocess.check_output(["squeue", "--noheader"]), seconds=60)
    assert "runner resume" in submitter.output


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("partition=absent", "Invalid partition"), ("setup=[exit]", "before it could start"), ("nodes=2", "strategy")],
)
def test_jobs_that_cannot_run_give_the_cause(slurm, run_command, setting, cause):
    outcome = run_command(*GATED, SLURM, "gate.point=0,1", f"hydra.launcher.{setting}")
    assert (outcome.exit_status > 0, cause in outcome.output, "Traceback" in outcome.output) == (True, True, False)


def test_under_srun_the_tasks_are_the_ranks(slurm, tmp_path):
    command = ["srun", "--ntasks=2", "--kill-on-bad-exit", sys.executable, "-m", "runner", *TWO_RANKS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    (path,) = tmp_path.rglob("result.json")
    check_two_ranks(json.loads(path.read_text()))


def test_in_a_sweep_the_tasks_of_a_job_are_the_ranks_of_a_point(slurm, run_command):
    outcome = run_command("-m", *TWO_RANKS, SLURM, "hydra.launcher.tasks_per_node=2", "seed=0,1")
    assert outcome.exit_status == 0, outcome.output
    for result in results_of(outcome.folder):
        check_two_ranks(result)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,9],cpu1", "gpu03"), ("a,b[1-2]", "a"), ("r[1,4]n[07-08]", "r1n07")]
)
def test_ranks_on_several_hosts_meet_at_the_first(monkeypatch, nodes, first):
    for name, value in {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_NODES": "2", "STEP_NODELIST": nodes}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert Launched("srun", 1, 2, 0).rendezvous(0).url.startswith(f"tcp://{first}:")
