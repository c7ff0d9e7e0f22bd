import pytest
import torch

from runner.stages.custom_ops import CustomOpsStage, ops

SQUARE = """
    def plain(x: Tensor) -> Tensor:
        return x * x

    square = declare(
        "square", reference=plain, kernels={{"{device}": lambda x: {kernel}}}, backward={backward},
        flops=lambda x: 7 * x.numel(), {more}
    )
"""
COMPILED = "workload,custom_ops,flops,compile"


def square(kernel="x.square()", backward="lambda gradient, x: 2 * x * gradient", device="cpu", more=""):
    return SQUARE.format(kernel=kernel, backward=backward, device=device, more=more)


def verdict(outcome):
    return outcome.facts("custom_ops")["ops"][0]["check"]


@pytest.mark.parametrize("backward", ["lambda gradient, x: {'x': 2 * x * gradient}", "None"])
def test_a_declared_op_is_checked_counted_compiled_and_removed(run_ops, write, backward):
    outcome = run_ops("dtype=bf16", modules=[write(square(backward=backward))], calls="ops.square(x)", stages=COMPILED)
    assert outcome.exit_status == 0
    assert (verdict(outcome)["passed"], verdict(outcome)["dtype"]) == (True, "bf16")
    assert verdict(outcome)["opcheck"] == ["mfu_runner::square"]
    assert outcome.case["flops"]["model"] == 7 * 6 * 8
    assert outcome.case["compile"]["breaks"] == []
    assert outcome.result["teardown"]["clean"]
    assert not hasattr(torch.ops.mfu_runner, "square")


def test_a_name_can_come_back_with_another_schema(make_run, write, tmp_path):
    run = make_run()
    CustomOpsStage(modules=[write(square())]).run(run, tmp_path)
    assert ops.square(torch.tensor([3.0])).item() == 9
    run.undo.unwind()
    again = """
        def plain(x: Tensor, *, plus: float = 0.0) -> tuple[Tensor, Tensor]:
            return x * x + plus, x.argmax()
        square = declare("square", reference=plain, kernels={"any": plain})
    """
    CustomOpsStage(modules=[write(again)]).run(make_run(), tmp_path)
    x = torch.tensor([3.0], requires_grad=True)
    value, _ = ops.square(x, plus=1.0)
    value.backward()
    assert (value.item(), x.grad.item()) == (10, 6)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (square(kernel="x.square() * 1.001"), "output 0 is off"),
        (square(kernel="x.square() * float('nan')"), "not finite"),
        (square(backward="lambda gradient, x: x * gradient"), "the gradient of argument 0 is off"),
        (square(more="fake=lambda x: x.new_empty(3)"), "opcheck's test_faketensor"),
        (square(kernel="x.square_().clone()", backward="lambda g, x: 2 * x * g"), "Op square"),
        (square(kernel="x.nonsense()"), "nonsense"),
        ("def square(x): return x * x\ndef static_op_square(x): return x * x + 1", "its direct form"),
    ],
    ids=["output", "nan", "gradient", "fake", "mutation", "error", "forms"],
)
def test_a_wrong_op_fails_the_run(run_ops, write, source, words):
    outcome = run_ops(modules=[write(source)], calls="ops.square(x * 1)")
    assert outcome.exit_status == 1
    assert words in outcome.result["error"]["message"]


def test_an_op_whose_reference_gives_nan_too_is_not_passed(run_ops, write):
    outcome = run_ops(modules=[write(square())], calls="ops.square(x.sqrt())")
    assert outcome.exit_status == 1
    assert "Op square cannot be checked at fp32: from its reference, output 0 is NaN" in outcome.case["reason"]


def test_an_example_checks_an_op_that_the_step_does_not_call(run_ops, write):
    example = "example=lambda device, dtype: [torch.randn(5, device=device, dtype=dtype)]"
    assert run_ops(modules=[write(square(kernel="x + 1", more=example))]).exit_status == 1


def test_a_direct_form_with_no_gradient_is_checked_on_outputs(run_ops, write):
    source = "def square(x): return x.detach() ** 2\ndef static_op_square(x): return x * x"
    assert verdict(run_ops("workload.step=forward", modules=[write(source)], calls="ops.square(x)"))["passed"]


@pytest.mark.parametrize(
    ("source", "calls", "reason"),
    [
        ("def square(x): return x * x", "ops.square(x)", "no reference"),
        (square(), "x + 1", "does not call it"),
        (square(device="npu", kernel="1 / 0"), "ops.square(x)", "its reference runs"),
    ],
)
def test_what_cannot_be_checked_is_recorded(run_ops, write, source, calls, reason):
    outcome = run_ops(modules=[write(source)], calls=calls, stages="workload,custom_ops,compile")
    assert (outcome.exit_status, verdict(outcome)["passed"]) == (0, None)
    assert reason in verdict(outcome)["reason"]


def test_editing_an_op_changes_the_key_of_the_compile_cache(make_run, write, tmp_path):
    keys = []
    for backward in ("lambda g, x: 2 * x * g", "lambda g, x: (x + x) * g"):
        run = make_run()
        CustomOpsStage(modules=[write(square(backward=backward))]).run(run, tmp_path)
        keys.append(sorted(run.code_keys.values()))
        run.undo.unwind()
    assert keys[0] != keys[1]
