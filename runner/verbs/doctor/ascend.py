"""The parts of an Ascend installation, found without importing torch_npu."""

import os
import platform
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from runner.devices import npu_stack
from runner.results import provenance
from runner.verbs.doctor.diagnosis import Diagnosis

# From COMPATIBILITY.en.md in Ascend/pytorch, August 2026.
CANN_FOR_TORCH_NPU = {
    **dict.fromkeys(("2.7.1", "2.8.0"), "8.3.RC1"),
    "2.9.0": "8.5.0",
    **dict.fromkeys(("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"), "9.1.0"),
}
PROGRAMS = {"bisheng": "Triton kernels cannot be built", "msprof": "the profiler gives no kernel times"}
# Inductor would otherwise build over a hundred tilings of the self-test's kernel.
QUICK_COMPILE = {"FAST_RUN_WITH_MAX_TILING_NUM": "2"}


def installation(device: str) -> Iterator[Diagnosis]:
    if device not in ("auto", "npu"):
        return
    versions = provenance.versions()
    if "torch-npu" not in versions:
        if reason := npu_stack.why_no_torch_npu():
            yield Diagnosis("torch-npu", reason, "FAIL")
        return
    if reason := npu_stack.why_no_inductor():
        yield Diagnosis("Inductor", reason, "FAIL")
    if (Version(versions.get("torch", "0")).local or "").startswith(("cu", "rocm", "xpu")):
        yield Diagnosis("torch", "torch_npu loads only beside the CPU build of torch. Install that one.", "FAIL")
    yield _cann(versions["torch-npu"])
    for program, without_it in PROGRAMS.items():
        path = shutil.which(program)
        yield Diagnosis(program, path or f"It is not on PATH, so {without_it}.", "ok" if path else "FAIL")
    smi = shutil.which("npu-smi")
    yield Diagnosis("npu-smi", smi or "It is not on PATH, so the preset's clock is used.", "ok" if smi else "note")


def _cann(torch_npu: str) -> Diagnosis:
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home or not Path(home).is_dir():
        return Diagnosis("CANN", "ASCEND_HOME_PATH names no folder. Source CANN's set_env.sh.", "FAIL")
    texts = (path.read_text(errors="replace") for path in Path(home).glob(f"{platform.machine()}-linux/*install.info"))
    stated = re.search(r"^version=(\S+)", "\n".join(texts), re.MULTILINE | re.IGNORECASE)
    found, paired = stated and stated[1], CANN_FOR_TORCH_NPU.get(torch_npu)
    text = f"{found or 'An unknown version'} in {home}"
    if paired is None:
        return Diagnosis(
            "CANN", f"{text}; we know of no version that the vendor pairs with torch_npu {torch_npu}", "note"
        )
    if found != paired:
        return Diagnosis("CANN", f"{text}; the vendor pairs torch_npu {torch_npu} with {paired}", "note")
    return Diagnosis("CANN", text)
