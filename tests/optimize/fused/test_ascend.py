"""With the real torch_npu and triton-ascend on stand-in CANN libraries, where kernels compile but compute nothing."""

import subprocess
import sys
from pathlib import Path

from tests.ascend.stand_in import environment


def test_the_kernels_fit_the_unified_buffer_of_a_910b():
    script = Path(__file__).with_name("on_device") / "compile_for_ascend.py"
    done = subprocess.run([sys.executable, script], env=environment(), capture_output=True, text=True, timeout=1200)
    assert "every kernel fits" in done.stdout, done.stderr[-4000:]
    assert "too large is refused: True" in done.stdout


def test_a_fused_llama_calls_torch_npus_own_operators(run_command, tmp_path):
    log = tmp_path / "cann.log"
    outcome = run_command(
        "device=npu", "workload=tiny", "workload.step=backward", "custom_ops=fused", "custom_ops.fuse_from=1",
        "custom_ops.check=false", "compile.check=false", "compile.backend=aot_eager",
        "pipeline=[workload,custom_ops,flops,compile]", env=environment(log=log),
    )  # fmt: skip
    assert outcome.exit_status == 0, outcome.output
    assert [swap["ran"] for swap in outcome.case["swaps"] if swap["op"] != "rms_norm"] == [True] * 3
    called = log.read_text()
    for kernel in ("RmsNorm", "AddRmsNorm", "RmsNormGrad", "RotaryPositionEmbedding", "SwiGlu", "SwiGluGrad"):
        assert f"aclnn{kernel}" in called
