"""A compiler that is missing, of the wrong version, or broken."""

import json
import re
import shutil
import sys
from importlib.machinery import PathFinder

import pytest

from runner.devices import npu_stack
from tests.ascend.stand_in import TRITON_ASCEND, environment
from tests.optimize.compile.helpers import on

SMALL = ("workload=tiny", "workload.config.num_hidden_layers=1", "benchmark.warmup=0", "benchmark.iters=2")
MAIN_JOB = ("+experiment=mfu_910b", *SMALL, "benchmark.profile=false")
OLD_KEY = {"torch_npu/_inductor/codegen/triton.py": "from triton.compiler.compiler import triton_key, make_backend"}
OLD_TORCH = {"torch/utils/_triton.py": "from triton.compiler.compiler import triton_key"}
EXTENSION = {"torch_npu/_inductor/runtime/triton_helpers.py": "extension = tl.extra.cann.extension"}
TRITON_3_2_0 = {"triton/backends/ascend/driver.py": "", "triton/compiler/compiler.py": "def triton_key(): ..."}
TRITON_3_6 = {"triton/backends/ascend/driver.py": "", "triton/language/extra/cann/__init__.py": ""}


def write_packages(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name.partition("/")[0] / "__init__.py").touch()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (OLD_KEY | TRITON_3_2_0, None),
        (EXTENSION | TRITON_3_6, None),
        (OLD_TORCH | EXTENSION | TRITON_3_2_0 | TRITON_3_6, None),
        (OLD_KEY | TRITON_3_6, "a later one is installed.*'triton-ascend==3.2."),
        (OLD_TORCH | EXTENSION | TRITON_3_6, "a later one is installed.*'triton-ascend>3.2.0,<3.3'"),
        (EXTENSION | TRITON_3_2_0, "an earlier one is installed.*'triton-ascend==3.6."),
        (OLD_KEY | {"triton/backends/nvidia/driver.py": ""}, "none is installed.*'triton-ascend==3.2."),
    ],
)
def test_pairs_are_judged_by_what_one_uses_and_the_other_has(tmp_path, monkeypatch, files, words):
    write_packages(tmp_path, files)
    monkeypatch.setattr(npu_stack, "find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)]))
    reason = npu_stack.why_no_inductor()
    assert re.search(words, reason) if words else reason is None


def require_an_eager_mfu(outcome, cause):
    assert outcome.exit_status == 0, outcome.output
    case = outcome.case
    assert (outcome.result["device"]["kind"], case["compile"]["compiled"], case["mfu"] > 0) == ("npu", False, True)
    assert cause in case["compile"]["reason"]
    assert re.search("MFU .*of EAGER code", outcome.output), outcome.output
    assert outcome.result["teardown"]["leaks"] == []


def test_with_the_wrong_triton_ascend_the_main_job_gives_an_eager_mfu(run_command):
    # 3.2.0 has no wheel for a Python after 3.11. None at all is the wrong one there.
    older = "3.2.0" if sys.version_info < (3, 12) else None
    wrong = environment(triton_ascend="3.6.0.post4" if TRITON_ASCEND == "3.2.0" else older)
    outcome = run_command(*MAIN_JOB, "custom_ops=default", env=wrong)
    require_an_eager_mfu(outcome, f"pip install 'triton-ascend=={TRITON_ASCEND[:3]}.*'")


def test_another_run_stops_before_compiling_and_names_the_version(run_command):
    outcome = run_command("pipeline=[workload,compile]", env=environment(triton_ascend=None))
    assert outcome.exit_status == 2
    assert all(part in outcome.output for part in ("triton-ascend==3.6.*", "compile.without_compiler=eager"))


def test_a_compiler_that_fails_on_every_kernel_leaves_the_main_job_unfused_and_eager(run_command, tmp_path):
    broken = environment() | {"CC": shutil.which("false"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    outcome = run_command(*MAIN_JOB, "custom_ops.fuse_from=1", "compile.cache=cold", env=broken)
    require_an_eager_mfu(outcome, "cannot compile even one line")
    assert outcome.case["swaps"] == []
    assert "Triton cannot run a kernel" in json.dumps(outcome.case)


def test_a_model_that_fails_to_compile_is_not_put_down_to_the_compiler(run_here):
    outcome = run_here(
        *on("break_in_a_loop"), "compile.backend=inductor", "compile.fullgraph=true", "compile.without_compiler=eager"
    )
    assert (outcome.exit_status, outcome.result["error"]["stage"]) == (1, "compile")


def test_with_no_cpp_compiler_the_cpu_is_measured_eagerly(run_command):
    outcome = run_command(*MAIN_JOB, "device=cpu", env={"CXX": "no-such-compiler"})
    assert outcome.exit_status == 0, outcome.output
    assert (outcome.case["compile"]["compiled"], outcome.case["seconds"]["median"] > 0) == (False, True)
    assert "Install g++" in outcome.output
