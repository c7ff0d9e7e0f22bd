import subprocess
import sys

import pytest

from runner.accuracy.tolerances import Tolerance
from runner.errors import InputError
from runner.stages.compile import CompileStage
from tests.optimize.compile.helpers import on


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "regionl"}, "Did you mean 'regional'"),
        ({"cache": "warm"}, "cold, shared"),
        ({"mode": "max-autotune", "backend": "eager"}, "needs compile.backend=inductor"),
        ({"shapes": [1]}, "compile.shapes must be from 2"),
        ({"shapes": [8], "strategy": "whole"}, "needs compile.strategy=piecewise"),
        ({"eager_pieces": "some"}, "`all` or a list"),
        ({"eager_pieces": [-1]}, "`all` or a list"),
        ({"strategy": "aot", "debug": True}, "no pieces"),
        ({"on_mismatch": "eager"}, "compile.debug=true"),
        ({"tolerances": {"bf61": Tolerance()}}, "Did you mean 'bf16'"),
        ({"tolerances": {"bf16": Tolerance(rtol=-1)}}, "bf16.rtol"),
        ({"resolvers": {"compiler_compil": "a:b"}}, "Did you mean 'compiler_compile'"),
        ({"resolvers": {"compiler_compile": 3}}, "pkg.mod:function"),
        ({"check_factor": float("nan")}, "check_factor"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        CompileStage(**settings)


def test_the_settings_import_without_torch():
    code = "import sys, runner.stages.compile as c; c.CompileStage(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_unknown_back_end_is_bad_input(run_here):
    outcome = run_here(*on("sine", backend="inducter"))
    assert outcome.exit_status == 2
    assert "Did you mean 'inductor'" in outcome.result["error"]["message"]


def test_the_debug_profile_checks_pieces(run_here):
    facts = run_here("compile=debug", *on("sine")).case["compile"]
    assert facts["strategy"] == "piecewise"
    assert facts["seconds_by_phase"]["check"] > 0


def test_a_missing_cpp_compiler_names_the_ways_out(run_here):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("/nowhere/g++",)}):
        assert "Install g++" in run_here(*on("sine", backend="inductor")).result["error"]["message"]
