"""These checks run on the device in KERNEL_DEVICE. On a CPU they need TRITON_INTERPRET=1, and use float32."""

import pytest

from runner.optimize.rewrites import catalog
from tests.optimize.fused.on_device.conftest import interpreter_rounds_as_chips_do  # noqa: F401
from tests.optimize.rewrites.rewriting import rewriting


@pytest.fixture
def rewrite(monkeypatch):
    monkeypatch.setattr(catalog, "rewrites_on", lambda device: catalog.on_hopper())
    with rewriting() as rewritten:
        yield rewritten
