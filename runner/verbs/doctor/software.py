"""What is installed and whether it fits together, found without importing torch, which may be what is broken."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement

from runner.results import provenance
from runner.verbs.doctor.diagnosis import Diagnosis
from runner.versions import why_unsupported


def packages() -> Iterator[Diagnosis]:
    yield Diagnosis("system", platform.platform())
    for name, version in provenance.versions().items():
        unmet = list(_unmet_requirements(name))
        yield Diagnosis(name, "; ".join([version, *unmet]), "FAIL" if unmet else "ok")
    if reason := why_unsupported("torch"):
        yield Diagnosis("torch", f"{reason}.", "FAIL")
    if reason := why_unsupported("transformers"):
        yield Diagnosis("transformers", f"{reason}, so transformers' models cannot be built.", "note")


def _unmet_requirements(package: str) -> Iterator[str]:
    with suppress(metadata.PackageNotFoundError):
        for requirement in map(Requirement, metadata.requires(package) or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            try:
                found = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                # Another package's may be left out on purpose; if it matters, the self-test fails.
                if package == provenance.OURS:
                    yield f"needs {requirement.name}, which is not installed"
            else:
                # torch_npu asks for torch's `+cpu`, which not every CPU build has in its version.
                builds = (found,) if "+" in found else (found, f"{found}+cpu")
                if not any(requirement.specifier.contains(build, prereleases=True) for build in builds):
                    yield f"needs {requirement.name}{requirement.specifier}, not {found}"


def compiler() -> Iterator[Diagnosis]:
    name = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")
    if path := shutil.which(name):
        answer = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace", timeout=30)
        yield Diagnosis("C++ compiler", answer.stdout.partition("\n")[0], "FAIL" if answer.returncode else "ok")
    else:
        yield Diagnosis(
            "C++ compiler", f"There is no {name}, which torch.compile needs. Install it or set CXX.", "FAIL"
        )


def variables() -> Iterator[Diagnosis]:
    if found := provenance.environment():
        yield Diagnosis("variables", "\n".join(f"{name}={value}" for name, value in found.items()))
