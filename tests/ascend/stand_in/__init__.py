"""The real torch_npu and triton-ascend, on stand-in CANN libraries. Values and times mean nothing there.

The packages live in a cache folder, since torch_npu without CANN breaks `import torch`. Only subprocesses see them.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# The versions for the suite's own torch. tests/stacks names those for the others.
TORCH_NPU = os.environ.get("STAND_IN_TORCH_NPU", "2.13.0")
TRITON_ASCEND = os.environ.get("STAND_IN_TRITON_ASCEND", "3.6.0.post4")
WITH_PROFILER_HEADERS = "torch-npu==2.13.0"
HELPERS = ("attrs", "decorator", "pybind11", "pyelftools")
COMPILER_TAG = re.compile(rb"_libstdcpp_cxxabi10\d\d")
CACHE = Path.home() / ".cache/mfu-runner-tests/ascend"


def _made_once(name, ingredients, make):
    folder = CACHE / f"{name}-{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            (folder / ".complete").touch()
    return folder


@cache
def installed(*requirements, compiler_tag=None):
    """A folder that holds these packages alone. The first call downloads them."""

    def make(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([*pip, *requirements], check=True)
        for library in folder.rglob("*.so") if compiler_tag else ():
            library.write_bytes(COMPILER_TAG.sub(compiler_tag, library.read_bytes()))

    return _made_once("packages", (requirements, compiler_tag, sys.implementation.cache_tag), make)


@cache
def _compiler_tag_of_torch():
    """pybind11 2 shares classes only between libraries of one g++ release, and conda-forge's is not the vendor's."""
    found = COMPILER_TAG.search(
        Path(find_spec("torch").origin).with_name("lib").joinpath("libtorch_python.so").read_bytes()
    )
    return found and found[0]


@cache
def cann(torch_npu):
    def make(folder):
        command = [sys.executable, HERE / "build.py", torch_npu, installed(WITH_PROFILER_HEADERS), folder]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(installed(*HELPERS))}, check=True)

    sources = [(HERE / name).read_text() for name in ("build.py", "cann.c", "rt.h", "msprof.py")]
    return _made_once("cann", (torch_npu, sources), make)


def environment(soc="Ascend910B3", cubes=20, devices=1, log=None, triton_ascend=TRITON_ASCEND):
    """For a subprocess. `log` is a file that gets a line for each kernel, mstx range, replay and collective."""
    torch_npu = installed(f"torch-npu=={TORCH_NPU}", compiler_tag=_compiler_tag_of_torch())
    triton = [installed(f"triton-ascend=={triton_ascend}")] if triton_ascend else []
    home = cann(torch_npu)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [torch_npu, *triton, installed(*HELPERS), ROOT])),
        "PATH": os.pathsep.join([str(home / "bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": str(home / "lib64"),
        # conda-forge keeps torch's headers here.
        "CPLUS_INCLUDE_PATH": str(Path(sys.prefix, "include")),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "STAND_IN_SOC": soc,
        "STAND_IN_CUBES": str(cubes),
        "STAND_IN_DEVICES": str(devices),
        "STAND_IN_LOG": str(log or ""),
        # One tiling a kernel where a chip would try over a hundred.
        "FAST_RUN_WITH_MAX_TILING_NUM": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHNPU_PRECOMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(CACHE / f"triton-{TORCH_NPU}-{triton_ascend}-{sys.implementation.cache_tag}"),
        "OMP_NUM_THREADS": "1",
    }


def logged(log, event):
    """The (subject, detail) of each line of that kind."""
    lines = (line.split("\t") for line in log.read_text().splitlines())
    return [(subject, detail) for kind, subject, detail in lines if kind == event]
