"""Real traces that others published. They are not part of the project."""

import pytest

from tests.conftest import ROOT


def outside(name):
    if not (path := ROOT.parent / "shared" / "data" / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path
