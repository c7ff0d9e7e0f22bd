"""The readers against what the stages really write."""

import json

import jsonschema
import pytest

from runner.__main__ import main
from runner.analysis.attention import has_dense_mask
from runner.results.reader import open_stored
from tests.results.schemas import schema

MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width, **where):
        super().__init__()
        self.projection = torch.nn.Linear(width, width, bias=False, **where)

    def forward(self, x, mask):
        x = self.projection(x)
        torch._dynamo.graph_break()
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)

def build(device, dtype, width):
    x = torch.randn(1, 4, 256, width, device=device, dtype=dtype)
    return Model(width, device=device, dtype=dtype), (x, torch.ones(256, 256, device=device, dtype=torch.bool).tril())
"""


def test_a_real_run_fits_the_schema_and_explains_itself(run_here, tmp_path, capsys):
    (tmp_path / "broken_graph.py").write_text(MODEL)
    common = ["workload=callable", f"workload.target={tmp_path}/broken_graph.py:build", "dtype=fp32", "soc=h200"]
    common += ["benchmark.warmup=1", "benchmark.iters=3"]
    compiling = ["compile.backend=aot_eager", "compile.strategy=whole", "compile.check=false"]
    eager = run_here(*common, "workload.arguments.width=16", "pipeline=[workload,flops,benchmark]")
    broken = run_here(*common, "workload.arguments.width=32", *compiling)
    assert "graph_break" in [finding["cause"] for finding in broken.case["findings"]]
    for outcome in (eager, broken):
        # On a busy machine the step may beat the ceiling, and then nothing is lost.
        lost = outcome.case["seconds"]["median"] * max(0, 1 - outcome.case["of_ceiling"])
        assert sum((outcome.case["losses"] or {}).values()) == pytest.approx(lost)
        assert outcome.result["status"] == "ok"
        jsonschema.validate(outcome.result, schema("result"))

    assert main(["report", str(broken.folder)]) == 0
    page = (broken.folder / "report.html").read_text()
    for words in ("broken_graph.py:11", "BOUND on H200", "Timeline", "Time by module", "Memory at the peak"):
        assert words in page
    with open_stored(broken.folder) as stored:
        assert has_dense_mask((run := stored.runs[0]).record.cases[0], run.record, run)

    capsys.readouterr()
    assert main(["compare", str(eager.folder), str(broken.folder), "--json"]) == 0
    (pair,) = json.loads(capsys.readouterr().out)["pairs"]
    assert pair["ratio"] * eager.case["seconds"]["median"] == pytest.approx(broken.case["seconds"]["median"])
    assert "arguments.width 16 -> 32" in pair["notes"][0]
    assert {"flops.model", "compile.breaks"} <= {entry["key"] for entry in pair["why"]["facts"]}
    assert any("attention" in entry["name"] for entry in pair["why"]["operators"])
