import itertools
import json
import textwrap

import pytest

IMPORTS = """
import torch
from torch import Tensor, nn
from runner.stages.custom_ops import declare, ops
"""


@pytest.fixture
def write(tmp_path):
    """Writes a user's module, and gives its path."""
    numbers = itertools.count()

    def write(source):
        path = tmp_path / f"user{next(numbers)}.py"
        path.write_text(IMPORTS + textwrap.dedent(source))
        return str(path)

    return write


@pytest.fixture
def run_ops(run_here, write, tmp_path):
    """Runs a step that returns the expression `calls` of x, or else the `workload`, with the stage so set."""

    def run(*overrides, calls="x * 2", workload=None, stages="workload,custom_ops", **settings):
        (tmp_path / "conf/custom_ops").mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf/custom_ops/mine.yaml").write_text(json.dumps({"defaults": ["default"], **settings}))
        if workload is None:
            file = write(f"""
                def build(device, dtype):
                    return lambda x: {calls}, (torch.randn(6, 8, device=device, dtype=dtype, requires_grad=True),)
            """)
            workload = ["workload=callable", f"workload.target={file}:build"]
        fixed = ["workload.step=backward", "dtype=fp32", f"pipeline=[{stages}]"]
        fixed += ["custom_ops=mine"] if "custom_ops" in stages else []
        fixed += ["compile.backend=aot_eager"] if "compile" in stages else []
        return run_here(*workload, *fixed, *overrides, config_dir=tmp_path / "conf")

    return run
