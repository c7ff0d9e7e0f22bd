"""What an Ascend installation lacks, found without importing it. The Makefile asks before anything is installed."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

DRIVER_FILES = (Path("/dev/davinci_manager"), Path("/usr/local/Ascend/driver"))
BACKEND_VARIABLE = "TORCHINDUCTOR_NPU_BACKEND"
TRITON_BACKENDS = ("default", "triton_experimental")
# Triton moved this function after 3.2. Only later releases of torch and torch_npu look in both places.
OLD_KEY_IMPORT = "from triton.compiler.compiler import triton_key"
# By whether that import is used, and whether CANN's extension of the language is, which 3.2.0 lacks.
VERSIONS = {
    (True, False): ("3.2.x", "==3.2.*"),
    (True, True): ("3.2.x after 3.2.0 (from Huawei; PyPI has none)", ">3.2.0,<3.3"),
    (False, True): ("3.6.x", "==3.6.*"),
    (False, False): ("3.6.x", "==3.6.*"),
}


def has_driver() -> bool:
    return any(path.exists() for path in DRIVER_FILES) or bool(shutil.which("npu-smi"))


def why_no_torch_npu() -> str | None:
    """None too on a host that is not an Ascend one."""
    if find_spec("torch_npu") or not (has_driver() or os.environ.get("ASCEND_HOME_PATH")):
        return None
    return (
        "This host has Ascend's driver or CANN, and this Python has no torch_npu. Use the Python that has it, or "
        "install the CPU build of torch (2.7 or later) and torch-npu of the same version: see docs/install.md. "
        "device=cpu measures the CPU."
    )


def why_no_inductor() -> str | None:
    """What would stop torch_npu's Inductor back end, with the way out."""
    if os.environ.get(BACKEND_VARIABLE, "default") not in TRITON_BACKENDS:
        return None
    key_users = (_source("torch_npu", "_inductor/codegen/triton.py"), _source("torch", "utils/_triton.py"))
    needs_old_key = any(OLD_KEY_IMPORT in source for source in key_users)
    needs_extension = "tl.extra.cann.extension" in _source("torch_npu", "_inductor/runtime/triton_helpers.py")
    version, pin = VERSIONS[needs_old_key, needs_extension]
    needed = f"This torch_npu compiles with triton-ascend {version}"
    # It installs as `triton`, over the package of that name.
    install = f"Run: pip uninstall -y triton triton-ascend && pip install 'triton-ascend{pin}'"
    if not _has("triton", "backends/ascend"):
        return f"{needed}, and none is installed. {install}"
    if needs_old_key and "triton_key" not in _source("triton", "compiler/compiler.py"):
        return f"{needed}, and a later one is installed. {install}"
    if needs_extension and not _has("triton", "language/extra/cann"):
        return f"{needed}, and an earlier one is installed. {install}"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["clang++", "g++"])):
        return "triton-ascend needs a C++ compiler. Install g++, or set CC to one."
    return None


def _has(package: str, name: str) -> Path | None:
    spec = find_spec(package)
    path = Path(spec.origin).parent / name if spec and spec.origin else None
    return path if path and path.exists() else None


def _source(package: str, file: str) -> str:
    path = _has(package, file)
    return path.read_text(encoding="utf-8") if path else ""
