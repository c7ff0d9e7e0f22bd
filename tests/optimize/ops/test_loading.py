import inspect
import subprocess
from pathlib import Path

import pytest
import torch

from runner.errors import InputError
from runner.stages.custom_ops import CustomOpsStage, ops

PAIRED = '''
    calls = []

    def double(x):
        """Twice x."""
        calls.append("direct")
        return [x * 2]

    def static_op_double(x):
        return x + x

    def nothing(x):
        return None

    def static_op_nothing(x):
        return None

    def static_op_alone(x):
        return x - 1
'''


def names(outcome):
    return [op["name"] for op in outcome.facts("custom_ops")["ops"]]


def test_only_public_ops_of_the_module_itself_are_loaded(run_ops, write):
    module = write("""
        from math import sqrt
        from os.path import join
        class Helper: ...
        def _private(x): return x
        def triple(x): return x * 3
        def reference_triple(x): return x + x + x
    """)
    outcome = run_ops(modules=[module], calls="ops.triple(x)")
    assert names(outcome) == ["triple"]
    assert outcome.facts("custom_ops")["ops"][0]["check"]["passed"]
    assert not hasattr(ops, "triple")


def test_relative_names_and_all(run_ops, tmp_path, monkeypatch):
    (tmp_path / "kernel_pack").mkdir()
    (tmp_path / "kernel_pack/fast.py").write_text("from math import sqrt\n__all__ = ['sqrt']\ndef hidden(): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert names(run_ops(package="kernel_pack", modules=[".fast"])) == ["sqrt"]


def test_a_clash_is_an_error_that_a_rename_resolves(run_ops, write):
    first, second = write("def scale(x): return x"), write("def scale(x): return -x")
    clash = run_ops(modules=[first, second])
    assert clash.exit_status == 2
    assert "an op named 'scale'" in clash.result["error"]["message"]
    assert names(run_ops(modules=[first, {"name": second, "rename": {"scale": "flip"}}])) == ["scale", "flip"]


def test_renaming_a_missing_op_is_an_error(run_ops, write):
    outcome = run_ops(modules=[{"name": write("def scale(x): return x"), "rename": {"scael": "other"}}])
    assert outcome.exit_status == 2
    assert "Did you mean 'scale'" in outcome.result["error"]["message"]


def test_a_failed_import_gives_its_cause_unless_optional(run_ops, write):
    module = write("import the_missing_dependency")
    assert "the_missing_dependency" in run_ops(modules=[module]).result["error"]["message"]
    outcome = run_ops(modules=[{"name": module, "optional": True}, {"name": "absent.so", "optional": True}])
    assert outcome.exit_status == 0
    first, second = outcome.facts("custom_ops")["modules"]
    assert "the_missing_dependency" in first["error"]
    assert (first["loaded"], second["loaded"]) == (False, False)


def test_two_forms_make_one_op(make_run, write, tmp_path):
    CustomOpsStage(modules=[write(PAIRED)]).run(make_run(), tmp_path)
    x, calls = torch.ones(3), inspect.unwrap(ops.double).__globals__["calls"]
    assert (ops.double.__name__, ops.double.__doc__) == ("double", "Twice x.")
    assert ops.double(x).tolist() == [2, 2, 2]
    assert ops.nothing(x) is None
    compiled = torch.compile(lambda x: ops.alone(ops.double(x)), fullgraph=True, backend="aot_eager")
    assert compiled(x).tolist() == [1, 1, 1]
    assert calls == ["direct"]
    assert sorted(vars(ops)) == ["alone", "double", "nothing"]


def test_a_compiled_library_gives_its_operators_in_every_run(run_ops, tmp_path):
    (tmp_path / "native.cpp").write_text("""
        #include <ATen/core/Tensor.h>
        #include <torch/library.h>
        TORCH_LIBRARY(native_example, m) { m.def("negate", [](const at::Tensor& x) { return x.neg(); }); }
    """)
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", "native.cpp", "-o", "native.so", *flags], cwd=tmp_path, check=True)
    for _ in range(2):
        outcome = run_ops(
            modules=[str(tmp_path / "native.so")], calls="ops.negate(x)", stages="workload,custom_ops,compile"
        )
        assert (outcome.exit_status, names(outcome)) == (0, ["negate"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"modules": [3]}, "a name or"),
        ({"modules": [{"name": "a", "optinal": True}]}, "Did you mean 'optional'"),
        ({"modules": [{"name": "a", "rename": {"x": "not a name"}}]}, "new Python name"),
        ({"modules": [".fast"]}, "custom_ops.package"),
        ({"providers": ["ligre"]}, "Did you mean 'liger'"),
        ({"swaps": {"A": "op(__import__('os'))"}}, "must be an op's name"),
        ({"swaps": {"A": "op("}}, "must be an op's name"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, words):
    with pytest.raises(InputError, match=words):
        CustomOpsStage(**settings)
