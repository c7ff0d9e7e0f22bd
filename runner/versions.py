"""The oldest torch and transformers that we support. pyproject.toml names none, so that pip replaces none."""

from importlib import metadata

from packaging.version import Version

from runner.errors import InputError

OLDEST = {"torch": (2, 7), "transformers": (5, 2)}


def why_unsupported(package: str) -> str | None:
    needed = f"{package} {'.'.join(map(str, OLDEST[package]))} or later is needed"
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"{needed}, and none is installed"
    return f"{needed}, and {found} is installed" if Version(found).release < OLDEST[package] else None


def require_supported(package: str, way_out: str) -> None:
    if reason := why_unsupported(package):
        raise InputError(f"{reason}. {way_out}")
