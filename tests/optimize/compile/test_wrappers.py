import pytest
import torch

from tests.optimize.compile import wrapped
from tests.optimize.compile.helpers import events, on, succeeded


@pytest.fixture
def at_depth(run_here):
    def run(layers, build, **arguments):
        given = [f"workload.arguments.{name}={value}" for name, value in {"layers": layers, **arguments}.items()]
        return run_here(*on(f"{wrapped.__name__}:{build}", "backward", "eager"), *given)

    return run


def traced(outcome):
    """The length of each graph that reached the back end."""
    files = [line["files"][0] for line in events(outcome, "compiler_manager_compile", "before")]
    return [(outcome.stage_folder("compile") / file).read_text().count("\n") for file in files]


def require_regional(few, many, block, copies):
    facts = succeeded(many)
    assert facts["strategy"] == "regional"
    assert (block, copies) in [(region["type"], region["copies"]) for region in facts["regions"]]
    assert traced(few) == traced(many)
    assert facts["recompiles"] == few.case["compile"]["recompiles"]
    return facts


@pytest.mark.parametrize(
    ("step", "graphs", "eager_callers"),
    [
        # The embedding, the block, the model's head and the wrapper's own code, where each is reached.
        ("through_forward", 4, []),
        ("past_the_model", 3, []),
        ("through_the_class", 3, ["forward"]),
        ("with_its_own_loop", 2, ["with_its_own_loop"]),
        ("in_two_halves", 3, ["in_two_halves"]),
        ("with_a_teacher", 4, []),
    ],
)
def test_the_work_does_not_grow_with_depth_however_a_wrapper_calls_its_model(at_depth, step, graphs, eager_callers):
    runs = [at_depth(layers, "wrapped", step=step) for layers in (2, 5)]
    facts = require_regional(*runs, "Block", 10 if step == "with_a_teacher" else 5)
    assert facts["graphs"] == graphs
    assert [caller.partition(" ")[0] for caller in facts["eager_callers"]] == eager_callers


@pytest.mark.parametrize("build", ["in_a_sequence", "in_a_closure"])
def test_nor_in_a_sequence_or_a_closure(at_depth, build):
    require_regional(at_depth(2, build), at_depth(5, build), "Block", 5)


def test_nor_in_the_users_own_ddp(at_depth, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        facts = require_regional(at_depth(2, "data_parallel"), at_depth(5, "data_parallel"), "Block", 5)
    finally:
        torch.distributed.destroy_process_group()
    assert (facts["graphs"], facts["eager_loops"]) == (3, ["", "module.trunk"])


@pytest.mark.parametrize("task", ["null", "CAUSAL_LM"])
def test_nor_under_peft_and_the_loss_is_compiled_too(at_depth, task):
    few, many = (at_depth(layers, "lora", task=task) for layers in (2, 5))
    facts = require_regional(few, many, "LlamaDecoderLayer", 5)
    # The embedding, the norm, the head, and the layer twice: the first one's input takes no gradient.
    assert facts["graphs"] == 5
    last = events(many, "compiler_manager_compile", "before")[-1]["files"][0]
    assert "cross_entropy" in (many.stage_folder("compile") / last).read_text()


def test_a_step_that_goes_round_the_blocks_is_compiled_whole_and_says_so(at_depth):
    facts = succeeded(at_depth(3, "wrapped", step="round_the_blocks"))
    assert (facts["strategy"], facts["graphs"], facts["regions"]) == ("whole", 1, [])
    assert "regional was tried" in facts["why"]
    assert sum(facts["seconds_by_phase"].values()) == pytest.approx(facts["first_step_seconds"], rel=0.05)


@pytest.mark.parametrize(("step", "idle"), [("with_a_spare_model", "spare.0"), ("past_the_model", "model")])
def test_a_region_that_is_never_called_is_not_listed_as_compiled(at_depth, step, idle):
    facts = succeeded(at_depth(3, "wrapped", step=step))
    assert facts["regions_not_called"] == [idle]
    assert idle not in [region["module"] for region in facts["regions"]]
