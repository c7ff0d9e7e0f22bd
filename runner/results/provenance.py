"""Where a result came from: versions, variables and code."""

import hashlib
import os
import platform
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import runner

OURS = "mfu-runner"
PACKAGES = (
    *("torch", "transformers", "triton", "torch-npu", "triton-ascend", "torchao", "flash-attn"),
    *("liger-kernel", "flag-gems", "hydra-core", "numpy"),
)
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
RELEVANT = re.compile(
    r"(TORCH|PYTORCH_|TRITON_|INDUCTOR_|CUDA_|CUBLAS|CUDNN_|NCCL_|HCCL_|ASCEND_|NPU_|OMP_|MKL_|KMP_|ONEDNN_|CATLASS_).*"
    r"|TASK_QUEUE_ENABLE|FASTAUTOTUNE|AUTOTUNE_METHOD|ENABLE_INPLACE_BUFFERS|ENABLE_PRINT_UB_BITS|CC|CXX"
)
SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE")
URL_WITH_LOGIN = re.compile(r"://.*[@?]")


@dataclass(slots=True)
class GitState:
    commit: str
    dirty: bool | None = None


@cache
def versions() -> dict[str, str]:
    found = {OURS: runner.__version__, "python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def environment() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if RELEVANT.fullmatch(name) and not SECRET_NAME.search(name) and not URL_WITH_LOGIN.search(value)
    }


def git_state(folder: Path) -> GitState | None:
    if not (lines := _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no")):
        return None
    commit = lines[0].split()[-1].decode()
    return None if commit == "(initial)" else GitState(commit, dirty=any(line[:1] != b"#" for line in lines))


def commit_date(folder: Path, commit: str) -> str | None:
    lines = _git(folder, "rev-list", "--max-count=1", "--format=%cI", commit, "--")
    return lines[-1].decode() if lines else None


def _git(folder: Path, *arguments: str) -> list[bytes]:
    """Nothing where there is no git, or no repository."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def is_installed(file: str) -> bool:
    return file.startswith(STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file


_digests_when_loaded: dict[str, tuple[object, str | None]] = {}
_not_the_users: dict[str, int] = {}
"""The ids of thousands of modules, by name. A run asks after each stage."""


def user_sources() -> dict[str, str | None]:
    """A digest of each loaded module that is neither installed nor ours, as its file was when first seen here.

    Call it soon after an import too: a later edit does not change the code that runs.
    """
    sources = {}
    for name, module in list(sys.modules.items()):
        if _not_the_users.get(name) == id(module):
            continue
        names = getattr(module, "__dict__", {})
        file, spec = str(names.get("__file__")), names.get("__spec__")
        # Inductor's generated code is loaded from its cache under torch's name.
        if name.startswith(("torch.", "runner.")) or file == runner.__file__ or is_installed(file):
            _not_the_users[name] = id(module)
        elif file.endswith(".py"):
            # A module that was loaded again has a new spec.
            if file not in _digests_when_loaded or _digests_when_loaded[file][0] is not spec:
                _digests_when_loaded[file] = spec, digest(Path(file))
            sources[file] = _digests_when_loaded[file][1]
    return dict(sorted(sources.items()))


def changed_files(first: Mapping[str, str | None], other: Mapping[str, str | None]) -> list[str]:
    """Of two runs' `sources`. A file that only one of them loaded is no change."""
    return [file for file, known in first.items() if other.get(file, known) != known]


def digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def digest_of_all(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files) if file.is_file())).hexdigest()
