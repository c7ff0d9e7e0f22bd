"""A script on the real torch_npu. Values and times mean nothing there."""

import pytest

from tests.ascend.stand_in import environment
from tests.conftest import Outcome

JOB = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.Linear(64, 64, bias=False))
model = model.to("npu", torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(torch.ones(96, 64), 8):
    model(batch.to("npu", torch.bfloat16)).sum().backward()
    optimizer.step()
"""


def test_a_script_is_counted_timed_and_profiled(run_command, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = run_command("measure", "hydra.run.dir=out", "--", "job.py", env=environment())
    outcome = Outcome(tmp_path / "out", done.exit_status)
    assert (done.exit_status, outcome.result["status"]) == (0, "ok"), done.output
    case, peak = outcome.case, outcome.result["peak"]
    assert (outcome.result["device"]["name"], case["job"]["steps"]) == ("Ascend910B3", 12)
    assert (case["flops"]["by_dtype"], case["flops"]["uncounted"]) == ({"bf16": 5 * 2 * 8 * 64 * 64}, [])
    assert case["mfu"] == pytest.approx(case["flops"]["model"] / case["seconds"]["mean"] / peak["flops"])
    assert case["profile"]["split"]["matmul"] > 0
