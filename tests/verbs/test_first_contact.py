import zipfile

from runner.results.archive import Archive
from tests.ascend.stand_in import environment


def test_every_step_runs_though_all_fail_and_the_archive_says_why(run_command, tmp_path):
    folder, secret = tmp_path / "我的 first,contact", "hunter2-Zq81xk"
    no_cann = environment() | {"LD_LIBRARY_PATH": "", "ASCEND_HOME_PATH": "", "MY_API_TOKEN": secret, "CXX": secret}
    outcome = run_command("first_contact", "--output", folder, env=no_cann)
    assert outcome.exit_status == 1, outcome.output
    assert outcome.output.splitlines()[-1] == f"{folder}.zip"
    archive = Archive(folder.with_suffix(".zip"))
    assert archive.read("summary.txt").decode().count("failed with status") == 3
    assert all(b"libhccl.so" in archive.read(f"{step}.txt") for step in ("doctor", "main_job"))
    assert b"test_on_chip.py" in archive.read("tests.txt")
    assert archive.run_folders() == ["run/"]
    archive.close()
    with zipfile.ZipFile(folder.with_suffix(".zip")) as packed:
        assert not [name for name in packed.namelist() if secret.encode() in packed.read(name)]


def test_a_step_that_hangs_is_stopped_and_nothing_is_overwritten(run_command, tmp_path):
    outcome = run_command("first_contact", "--timeout", "0.01", "-o", "sent")
    assert (outcome.exit_status, (tmp_path / "sent/summary.txt").read_text().count("stopped after")) == (1, 3)
    again = run_command("first_contact", "-o", "sent")
    assert (again.exit_status, "already exists" in again.output) == (2, True)
