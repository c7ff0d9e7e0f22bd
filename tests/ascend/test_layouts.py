"""Each layout on the real torch_npu and its HCCL process group. Values mean nothing there."""

import json
import subprocess
import sys

from tests.ascend.stand_in import environment, logged


def test_each_layout_starts_over_hccl(tmp_path):
    env = environment(devices=2, log=(log := tmp_path / "calls.tsv"), triton_ascend=None)
    env["PYTORCH_NO_NPU_MEMORY_CACHING"] = "1"
    command = [sys.executable, "-m", "tests.ascend.inner.layout_ranks"]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], env=env, cwd=tmp_path) for rank in range(2)]
    assert [rank.wait(600) for rank in ranks] == [0, 0]
    found = json.loads((tmp_path / "0.json").read_text())
    assert found["replicas"] == {"error": None, "calls": ["all_reduce"]}
    assert found["tensor"] == {"error": None, "calls": ["all_gather", "all_reduce", "reduce_scatter"]}
    assert found["context"] == {"error": None, "calls": ["all_to_all"]}
    # No kernel counts the tokens of each expert, so the step ends after the ranks have exchanged those counts.
    assert found["expert"]["calls"] == ["all_to_all"]
    assert {"HcclAllGather", "HcclAllReduce"} <= {name for name, _ in logged(log, "collective")}
