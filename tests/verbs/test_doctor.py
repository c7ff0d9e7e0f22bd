import re

from tests.ascend.stand_in import environment


def statuses(outcome):
    return {
        subject: status for status, subject in re.findall(r"^  (ok|note|FAIL) +(\S+)", outcome.output, re.MULTILINE)
    }


def test_a_sound_cpu_passes_and_no_secret_is_shown(run_command, tmp_path):
    outcome = run_command("doctor", "--device", "cpu", env={"TORCH_HUB_TOKEN": "hunter2", "OMP_NUM_THREADS": "1"})
    assert outcome.exit_status == 0, outcome.output
    assert {"torch", "C++", "arithmetic", "memory", "profiler", "flops", "collectives", "compiling"} <= {
        *statuses(outcome)
    }
    assert "OMP_NUM_THREADS=1" in outcome.output
    assert "hunter2" not in outcome.output
    assert not list(tmp_path.iterdir())


def test_on_kernels_that_do_nothing_exactly_the_checks_of_values_fail(run_command):
    outcome = run_command("doctor", "--timeout", "900", env=environment())
    found = statuses(outcome)
    assert outcome.exit_status == 1
    assert {found[name] for name in ("arithmetic", "graphs", "compiling")} == {"FAIL"}
    assert outcome.output.count("The result differs from the host's") == 3, outcome.output
    working = ("device", "preset", "copies", "memory", "profiler", "flops", "collectives", "events", "fallbacks")
    assert {found[name] for name in working} == {"ok"}, outcome.output
    assert re.search(r"CANN +9\.1\.0.*preset +910B3; peak TFLOP/s: fp16 294\.9", outcome.output, re.DOTALL)


def test_a_missing_cann_and_compiler_are_named(run_command):
    broken = environment() | {"LD_LIBRARY_PATH": "", "ASCEND_HOME_PATH": "", "CXX": "no-such-compiler"}
    outcome = run_command("doctor", env=broken)
    assert {statuses(outcome)[name] for name in ("C++", "CANN", "device")} == {"FAIL"}
    assert "libhccl.so" in outcome.output
    assert "Traceback" not in outcome.output


def test_versions_that_do_not_fit_and_a_hang_are_findings(run_command, tmp_path):
    installed = tmp_path / "torchao-9.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: torchao\nVersion: 9.0\nRequires-Dist: torch==1.0.*\n")
    outcome = run_command("doctor", "--device", "cpu", "--timeout", "0.01")
    assert re.search(r"FAIL +torchao +9\.0; needs torch==1\.0\.\*, not 2\.", outcome.output)
    assert re.search(r"FAIL +device +No answer in 0\.01 s", outcome.output)


def test_after_a_crash_the_other_checks_still_run(run_command, tmp_path):
    # Python imports this file as it starts. The process dies where a driver's fault would end it.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def watch(event, arguments):\n"
        "    if event == 'import' and arguments[0] in ('runner.stages.flops', 'torch._inductor.compile_fx'):\n"
        "        os.write(2, b'last words')\n"
        "        os._exit(7)\n"
        "if '--multiprocessing-fork' in sys.orig_argv:\n"
        "    sys.addaudithook(watch)\n"
    )
    outcome = run_command("doctor", "--device", "cpu", env={"PYTHONPATH": str(tmp_path)})
    assert re.search(r"FAIL +flops +The process died with status 7\..*?last words", outcome.output, re.DOTALL)
    assert (statuses(outcome)["collectives"], outcome.output.count(" arithmetic ")) == ("ok", 1)
