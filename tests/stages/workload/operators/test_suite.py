import json
import os
from collections import Counter

import pytest
import torch

from runner.dtypes import DType
from runner.errors import InputError
from runner.stages.workload.operators import OperatorWorkload
from runner.workloads.operators.catalogue import BUILT_IN
from runner.workloads.operators.declaration import FAMILIES

KERNELS = "tests.stages.workload.operators.kernels"
SHAPE_FILE = """
small: &small
  shapes: [[3, 5]]
  shape_desc: "rows, columns"
softmax:
  <<: *small
reduction:
  shapes: [[9, 9]]
UnaryReductionBenchmark:
  shapes:
    - [7, 7]  # a comment
    - [7, 7]
BlasBenchmark:
  shapes: [[2, 3, 4, 5]]
Benchmark:
  shapes: [[6]]
index:
  shapes: [[[8, 8], [[2], [3, 2]]]]
not_ours:
  shapes: [[[32, 4], -1, false]]
"""


@pytest.fixture
def suite(run_here):
    def run(*overrides, pipeline="workload,benchmark"):
        quick = ("benchmark.warmup=0", "benchmark.iters=2")
        outcome = run_here("workload=operators", f"pipeline=[{pipeline}]", *quick, *overrides)
        assert outcome.result["teardown"]["leaks"] == []
        return outcome

    return run


@pytest.fixture
def cases_of(make_run, tmp_path):
    return lambda **settings: OperatorWorkload(**settings).cases(make_run(dtype=DType(explicit=False)), tmp_path)


def statuses(outcome):
    return {case["name"]: case["status"] for case in outcome.result["cases"]}


def test_sixty_operators_of_every_family_run_forward_and_backward(cases_of):
    ran = {"forward": set(), "backward": set()}
    for step, names in ran.items():
        for case in cases_of(step=step, level="comprehensive"):
            operator, recipe = case.recipe.operator, case.recipe
            if case.status != "ok":
                assert step == "backward" and "has no backward pass" in case.reason, case.reason
            elif recipe.shape == tuple(operator.default_shapes.core[0]):
                with case.open("cpu", "reference") as instance:
                    outputs = instance.step()
                    results = [leaf.grad for leaf in instance.leaves] or [
                        outputs[0] if type(outputs) is not torch.Tensor else outputs
                    ]
                    assert all(result.isfinite().all() and result.any() for result in results), case.name
                names.add((operator.family, operator.name))
    assert len(ran["forward"]) == len(BUILT_IN) and len(ran["backward"]) >= 60
    assert {family for family, _ in ran["backward"]} == set(FAMILIES)


def test_every_default_shape_suits_its_operator(make_run):
    from runner.stages.workload.operators.cases import make_cases

    for selected in OperatorWorkload(level="comprehensive").selection(large_too=True):
        selected.dtypes[1:] = []
        for case in make_cases(selected, "forward", make_run()):
            with case.open("meta", "reference") as instance:
                assert instance.step() is not None, case.name


def test_a_suite_is_counted_compiled_checked_and_logged(suite):
    settings = ["workload.ops=[mm]", "workload.shapes=[[1,8,16,32],[1,4,4,4]]", "dtype=fp32", "benchmark.record=log"]
    outcome = suite(*settings, "compile.backend=aot_eager", pipeline="workload,flops,compile,benchmark")
    case = outcome.case
    assert case["flops"]["model"] == 2 * 8 * 16 * 32 and case["compile"]["compiled"] and case["check"]["passed"]
    assert case["seconds"]["mode"] == "kernel" and case["profile"] is None
    (line,) = (outcome.stage_folder("benchmark") / "record.log").read_text().splitlines()
    record = json.loads(line.removeprefix("[INFO] "))
    first, _ = record.pop("result")
    assert record == {"op_name": "mm", "dtype": "torch.float32", "mode": "kernel", "level": "core"}
    assert first == {
        **dict.fromkeys(("legacy_shape", "gbps_base", "gbps", "accuracy", "utilization", "compared_speedup")),
        "error_msg": None,
        "shape_detail": [[8, 32], [32, 16]],
        "latency": pytest.approx(case["seconds"]["median"] * 1e3),
        "latency_base": pytest.approx(case["baseline_seconds"]["median"] * 1e3),
        "speedup": pytest.approx(first["latency_base"] / first["latency"]),
        "tflops": pytest.approx(2 * 8 * 16 * 32 / first["latency"] / 1e9),
    }


def test_failures_are_recorded_and_the_suite_goes_on(suite):
    candidates = f"{{softmax:'{KERNELS}:softmax_over_the_wrong_dim',exp:'{KERNELS}:asks_for_a_petabyte'}}"
    settings = ["workload.ops=[softmax,exp,mm,relu]", "workload.shapes=[[8,8]]", "dtype=fp32", "benchmark.record=log"]
    outcome = suite(*settings, f"workload.candidates={candidates}")
    wrong, too_large, misshapen, fine = outcome.result["cases"]
    assert outcome.exit_status == 1 and list(statuses(outcome).values()) == ["failed"] * 3 + ["ok"]
    assert "Wrong result" in wrong["reason"] and wrong["seconds"] is None and fine["seconds"]["median"] > 0
    assert "memory" in too_large["reason"] and "B, M, N, K" in misshapen["reason"]
    assert (outcome.stage_folder("benchmark") / "record.log").read_text().count("Wrong result") == 1


def test_gradients_are_checked(suite):
    candidates = f"{{relu:'{KERNELS}:relu_with_no_gate_on_its_gradient',softmax:'{KERNELS}:fused_softmax'}}"
    outcome = suite(
        f"workload.candidates={candidates}", "workload.step=backward", "workload.shapes=[[8,8]]", "dtype=bf16"
    )
    assert statuses(outcome) == {"relu bf16 8x8": "failed", "softmax bf16 8x8": "ok"}
    assert "gradient of input 0" in outcome.case["reason"]


def test_a_users_own_operator_is_timed_as_it_is(suite):
    outcome = suite(f"workload.modules=[{KERNELS}]", "compile.backend=eager", pipeline="workload,compile,benchmark")
    names = [f"add_relu {dtype} {shape}" for dtype in ("fp32", "int32") for shape in ("8x8", "4x32")]
    assert statuses(outcome) == dict.fromkeys(names, "ok")
    assert outcome.case["compile"]["compiled"] is False


def test_a_registered_custom_op_as_the_candidate(suite, tmp_path):
    (tmp_path / "mine.py").write_text("def rectify(x):\n    return x.clamp_min(0)\n")
    settings = [f"custom_ops.modules=[{tmp_path / 'mine.py'}]", "workload.shapes=[[8]]", "dtype=fp32"]
    pipeline = "workload,custom_ops,benchmark"
    assert suite(*settings, "workload.candidates={relu:rectify}", pipeline=pipeline).case["check"]["passed"]
    assert "Wrong result" in suite(*settings, "workload.candidates={abs:rectify}", pipeline=pipeline).case["reason"]
    assert suite(*settings, "workload.candidates={relu:absent}", pipeline=pipeline).exit_status == 2


def test_an_unsupported_pair_is_skipped_with_the_reason(suite):
    settings = [
        "workload.ops=[mean,bitwise_and]",
        "workload.dtypes=[torch.int32,bool,cfloat]",
        "workload.shapes=[[8,8]]",
    ]
    outcome = suite(*settings, "benchmark.mode=operator")
    ok = [name for name, status in statuses(outcome).items() if status == "ok"]
    assert ok == ["mean complex64 8x8", "bitwise_and int32 8x8", "bitwise_and bool 8x8"]
    assert outcome.exit_status == 0 and "mean does not support int32 on cpu" in outcome.case["reason"]


def test_a_shape_too_large_for_the_machine_is_never_built(cases_of):
    huge, small = cases_of(ops="add", dtypes="fp32", shapes=[[2**40], [4]])
    assert (huge.status, small.status) == ("skipped", "ok") and "32,768.0 GiB" in huge.reason


def test_the_operators_own_entry_wins_then_its_familys(tmp_path):
    (tmp_path / "shapes.yaml").write_text(SHAPE_FILE)
    workload = OperatorWorkload(shape_file=str(tmp_path / "shapes.yaml"))
    chosen = {selected.operator.name: selected for selected in workload.selection(large_too=True)}
    assert (chosen["softmax"].shapes, chosen["softmax"].shape_desc) == ([(3, 5)], "rows, columns")
    assert chosen["sum"].shapes == [(7, 7)] and chosen["sort"].shapes == [(9, 9)]
    assert chosen["bmm"].shapes == [(2, 3, 4, 5)] and chosen["relu"].shapes == [(6,)]
    assert chosen["index"].shapes == [((8, 8), ((2,), (3, 2)))]
    assert "conv2d" not in chosen and "mv" not in chosen


def test_comprehensive_adds_shapes_a_layout_and_metrics(cases_of):
    core, more = (cases_of(ops=["mm", "mv"], dtypes="fp32", level=level) for level in ("core", "comprehensive"))
    assert {case.name for case in core} < {case.name for case in more}
    assert set(core[0].needs.metrics) < set(more[0].needs.metrics)
    layouts = Counter((case.recipe.operator.name, case.recipe.layout) for case in more)
    assert layouts["mm", "column_major"] == layouts["mm", "row_major"] and not layouts["mv", "column_major"]
    transposed = next(case for case in more if case.name == "mm fp32 2x64x64x64 column_major")
    with transposed.open("cpu", "reference") as instance:
        assert instance.args[1].stride() == (1, 64)


def test_cases_spread_over_two_devices_merge_in_order(run_command, tmp_path):
    (tmp_path / "site").mkdir()
    two_cpus = "from runner.devices.cpu import Cpu\nCpu.count = classmethod(lambda cls: 2)\n"
    (tmp_path / "site/sitecustomize.py").write_text(two_cpus)
    outcome = run_command(
        *("device=cpu", "dtype=fp32", "workload=operators", "workload.ops=[add,relu]", "workload.shapes=[[1],[2],[3]]"),
        *("pipeline=[workload,benchmark]", "benchmark=quick", "benchmark.parallel=2", "benchmark.record=log"),
        env={"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]])},
    )
    assert outcome.exit_status == 0, outcome.output
    assert list(statuses(outcome)) == [f"{op} fp32 {size}" for op in ("add", "relu") for size in (1, 2, 3)]
    assert list((outcome.folder / "parts").iterdir())
    lines = (outcome.stage_folder("benchmark") / "record.log").read_text().splitlines()
    assert [len(json.loads(line.removeprefix("[INFO] "))["result"]) for line in lines] == [3, 3]


def test_more_devices_than_exist_is_an_error(run_command):
    outcome = run_command("device=cpu", "workload=operators", "workload.ops=[add]", "benchmark.parallel=2")
    assert outcome.exit_status == 2 and "Traceback" not in outcome.output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ops": ["sofmax"]}, "Did you mean 'softmax'"),
        ({"candidates": {"sofmax": "a:b"}}, "Did you mean 'softmax'"),
        ({"level": "full"}, "comprehensive"),
        ({"dtypes": ["int33"]}, "Did you mean 'int32'"),
        ({"dtypes": ["tf32"]}, "Use dtype=tf32"),
        ({"step": "train"}, "backward, forward"),
        ({"shapes": [64, 64]}, "list of lists"),
        ({"shapes": [[-4, 4]]}, "from 0 up"),
        ({"shapes": [["64x64"]]}, "whole numbers"),
        ({"shapes": [[2**60]]}, "Sizes go up to"),
        ({"shape_file": "absent.yaml"}, "Cannot read"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        OperatorWorkload(**settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a shape file"),
        ("mm: [[1, 2, 3, 4]]", "no `shapes` key"),
        ("mm: {shape: [[1, 2, 3, 4]]}", "Did you mean 'shapes'"),
        ("mm: {shapes: []}", "list of lists"),
        ("sofmax: {shapes: [[4]]}", "Did you mean 'softmax'"),
    ],
)
def test_bad_shape_files(tmp_path, text, message):
    (tmp_path / "shapes.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        OperatorWorkload(shape_file=str(tmp_path / "shapes.yaml"))


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["kernel", "graph"])
def test_on_a_gpu(suite, mode):
    settings = ["workload.ops=[amax,softmax]", "workload.shapes=[[64,4096],[0,8]]", "workload.dtypes=[int32,bf16]"]
    cases = suite("device=cuda", *settings, f"benchmark.mode={mode}").result["cases"]
    timed = [case for case in cases if case["work"]["shape"] == [64, 4096] and case["seconds"]]
    assert len(timed) == 3 and all(case["seconds"]["median"] > 1e-6 for case in timed)
    assert mode != "kernel" or "launches no kernel" in cases[-1]["reason"]
