"""`python -m tests.stacks [VERSION ...]`: the core tests and the Ascend stand-in's, on other versions of everything.

It needs only micromamba. PyPI's torch is a CUDA build, beside which torch_npu does not load, so torch is conda-forge's.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
CACHE = Path.home() / ".cache/mfu-runner-tests/stacks"
TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis")
CORE = (
    "tests/stacks/check_core.py",
    *(f"tests/flops/test_{name}.py" for name in ("count", "hooks", "recurrent")),
    "tests/timing/test_modes.py",
)
STAND_IN = (
    "tests/ascend/test_experiment.py",
    "tests/ascend/test_torch_npu.py::test_on_stand_in_cann[check_device]",
    "tests/ascend/test_installation.py::test_a_broken_torch_npu_never_becomes_a_cpu_run",
    "tests/ascend/test_no_compiler.py::test_with_the_wrong_triton_ascend_the_main_job_gives_an_eager_mfu",
)


class Stack(NamedTuple):
    torch: str
    transformers: str
    python: str
    torch_npu: str = ""
    triton_ascend: str = ""


STACKS = (
    Stack("2.7.1", "5.2.0", "3.11", "2.7.1", "3.2.0"),
    Stack("2.8.0", "5.3.0", "3.11", "2.8.0", "3.2.0"),
    Stack("2.9.1", "5.5.4", "3.11", "2.9.0.post2", "3.2.0"),
    Stack("2.10.0", "5.14.1", "3.11", "2.10.0.post4", "3.2.0"),
    Stack("2.10.0", "5.8.0", "3.12", "2.10.0.post7", "3.6.0.post4"),
    Stack("2.12.1", "5.8.0", "3.11", "2.12.0", "3.2.0"),
    # torch_npu 2.14.0 crashes as it loads beside this build, which has another version of pybind11's internals.
    Stack("2.14.1", "5.27.1", "3.13"),
)
# torch_npu 2.7.1 crashes as it loads beside conda-forge's later build.
BUILDS = {"2.7.1": "cpu_mkl*_102"}
NAMED = {stack.torch_npu or stack.torch: stack for stack in STACKS} | {"oldest": STACKS[0], "newest": STACKS[-1]}


def installed(stack):
    """The environment's folder. The first call downloads it."""
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    from_conda = [f"python={stack.python}", f"pytorch={stack.torch}={BUILDS.get(stack.torch, 'cpu_mkl*')}", "pip"]
    from_pypi = [*ours, *TEST_TOOLS, f"transformers=={stack.transformers}"]
    folder = CACHE / f"{stack.torch}-{hashlib.sha256(repr([from_conda, from_pypi]).encode()).hexdigest()[:12]}"
    if not (folder / "complete").exists():
        if not shutil.which("micromamba"):
            sys.exit("The other stacks come from conda-forge. Put micromamba on the PATH, then run this again.")
        shutil.rmtree(folder, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, *from_conda], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *from_pypi], check=True)
        (folder / "complete").touch()
    return folder


def environment(stack, folder):
    return os.environ | {
        # conda-forge's Inductor finds its headers by this.
        "CONDA_PREFIX": str(folder),
        "MFU_RUNNER_TEST_CACHE": str(folder / "test_cache"),
        "STAND_IN_TORCH_NPU": stack.torch_npu,
        "STAND_IN_TRITON_ASCEND": stack.triton_ascend,
    }


def download(stack):
    folder = installed(stack)
    if stack.torch_npu:
        command = [folder / "bin/python", "-c", "from tests.ascend.stand_in import environment; environment()"]
        subprocess.run(command, cwd=ROOT, env=environment(stack, folder), check=True)


def run_tests(stack, workers):
    """Whether all passed, and a cell for the core tests and for the stand-in's."""
    folder = installed(stack)
    report = folder / "report.xml"
    report.unlink(missing_ok=True)
    options = ["-q", "--tb=short", "--disable-warnings", "--durations=5", f"--junitxml={report}", f"-n={workers}"]
    # The longest first, so that no worker is left with one at the end.
    tests = [*STAND_IN, *CORE] if stack.torch_npu else CORE
    command = [folder / "bin/python", "-m", "pytest", *options, "--dist=worksteal", *tests]
    status = subprocess.run(command, cwd=ROOT, env=environment(stack, folder)).returncode
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    ran = [case for case in cases if case.find("skipped") is None]
    on_stand_in = [case for case in ran if case.get("classname").startswith("tests.ascend")]
    return status == 0, [_cell([case for case in ran if case not in on_stand_in]), _cell(on_stand_in)]


def _cell(cases):
    passed = [case for case in cases if case.find("failure") is None and case.find("error") is None]
    return f"{len(passed)} of {len(cases)} pass" if cases else "not run"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stacks", description=__doc__)
    parser.add_argument("stacks", nargs="*", metavar="VERSION", help=f"any of {', '.join(NAMED)}; default: all")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--download", action="store_true", help="install the stacks, and run no test")
    options = parser.parse_args()
    if unknown := set(options.stacks) - NAMED.keys():
        parser.error(f"no stack is named {unknown.pop()}. Choose from {', '.join(NAMED)}.")
    stacks = [NAMED[name] for name in options.stacks] or STACKS
    if options.download:
        for stack in stacks:
            download(stack)
        return 0
    outcomes = {stack: run_tests(stack, options.workers) for stack in stacks}
    print("| torch | transformers | Python | torch_npu | triton-ascend | Core tests | Stand-in tests |")
    print("|---" * 7 + "|")
    for stack, (_, cells) in outcomes.items():
        print(f"| {' | '.join([*stack, *cells])} |")
    return int(not all(has_passed for has_passed, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
