import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import flop_registry, register_flop_formula

from runner.flops.work import ASSUMED_ROUTING
from runner.pipeline import UndoLog
from runner.stages.flops import count, counting, on_meta, register_formula
from tests.flops.devices import backward_of, on_each_device, tensors

ONE_PRODUCT = 2 * 4 * 16 * 16


def block(device):
    return nn.Sequential(nn.Linear(16, 16, device=device), nn.Tanh())


class Recomputed(torch.autograd.Function):
    """Checkpointing as other libraries write it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.function(x)
        y.backward(gradient)
        return None, x.grad


CHECKPOINTS = {
    "reentrant": lambda module, x: checkpoint(module, x, use_reentrant=True),
    "by saved tensors": lambda module, x: checkpoint(module, x, use_reentrant=False),
    "of a function": lambda module, x: Recomputed.apply(lambda x: (x @ module[0].weight).tanh(), x),
}


@on_each_device
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recomputation_is_in_hardware_flops_only(device, kind):
    first, second, (x,) = block(device), block(device), tensors(device, (4, 16), requires_grad=True)
    counted = count(backward_of(lambda: CHECKPOINTS[kind](second, CHECKPOINTS[kind](first, x))))
    assert (counted.model, counted.hardware) == (12_288, 16_384)
    assert counted.by_phase == {"forward": 4_096, "backward": 8_192, "recompute": 4_096}


def test_what_selective_checkpointing_saves_is_not_recomputed():
    module, (x,) = block("cpu"), tensors("cpu", (4, 16), requires_grad=True)

    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE

    options = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(policy)}
    assert count(backward_of(checkpoint, module, x, **options)).hardware == 3 * ONE_PRODUCT


@on_each_device
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_that_ends_in_attention(device, reentrant):
    layer, (x,) = nn.Linear(16, 16, device=device), tensors(device, (1, 1, 4, 16), requires_grad=True)

    def attend(x):
        return nn.functional.scaled_dot_product_attention(*[layer(x)] * 3)

    forward = ONE_PRODUCT + (attention := 2 * 16 * 32)
    counted = count(backward_of(checkpoint, attend, x, use_reentrant=reentrant))
    assert counted.by_phase == {"forward": forward, "backward": 2 * forward, "recompute": forward + attention // 2}


def test_a_gradient_penalty_is_not_taken_for_recomputation():
    x, weight = tensors("cpu", (4, 16), (16, 16), requires_grad=True)

    def step():
        (gradient,) = torch.autograd.grad((x @ weight).sum(), x, create_graph=True)
        gradient.square().sum().backward()

    assert count(step).by_phase == {"forward": ONE_PRODUCT, "backward": 2 * ONE_PRODUCT}


@on_each_device
def test_the_splits_by_module_operator_and_phase(device):
    model = nn.Sequential(block(device), nn.Linear(16, 8, bias=False, device=device))
    optimizer, (x,) = torch.optim.SGD(model.parameters()), tensors(device, (4, 16))
    optimizer.register_step_post_hook(lambda *_: x @ x.T)

    def step():
        (model(x) @ x[:, :8].T).sum().backward()
        optimizer.step()

    counted = count(step)
    assert counted.by_module == {"Sequential.0.0": 2 * 2048, "Sequential.1": 3 * 1024, "(no module)": 2 * 256 + 512}
    assert counted.by_phase == {"forward": 2048 + 1024 + 256, "backward": 2048 + 2 * 1024 + 256, "optimizer": 512}
    addmm = counted.by_operator["aten::addmm"]
    assert (addmm.calls, addmm.flops, addmm.bytes) == (1, 2048, 4 * (16 + 64 + 256 + 64))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_autocast_shows_in_the_formats(device):
    layer, (x,) = nn.Linear(16, 16, device=device), tensors(device, (1, 1, 4, 16))

    def forward():
        with torch.autocast(device, torch.bfloat16):
            y = nn.functional.scaled_dot_product_attention(layer(x), x, x)
        return y.float() @ layer.weight

    assert count(forward).by_dtype == {"bf16": ONE_PRODUCT + 1024, "fp32": ONE_PRODUCT}


@on_each_device
def test_unavoidable_bytes_leave_out_what_fusion_or_luck_could_save(device):
    table, weight, cache = tensors(device, (1000, 16), (16, 16), (50, 16))
    ids = torch.zeros(4, dtype=torch.long, device=device)

    def step():
        x = nn.functional.embedding(ids, table)
        cache[:4] = x
        return ((x @ weight).relu() @ weight) + torch.zeros_like(table)[:4]

    assert count(step).unavoidable_bytes == 4 * 8 + 4 * (16 * 16) + 2 * 4 * (4 * 16)


@pytest.fixture
def custom_op():
    library = torch.library.Library("flops_test", "FRAGMENT")
    library.define("square(Tensor x) -> Tensor")
    library.impl("square", lambda x: x @ x, "CompositeExplicitAutograd")
    yield torch.ops.flops_test.square
    library._destroy()


def test_an_operator_with_no_formula_is_listed_until_it_has_one(custom_op):
    def step():
        for size in (4, 4, 2):
            custom_op(torch.ones(size, size))

    listed = [{"op": "flops_test::square", "calls": 3, "shapes": [[[4, 4]], [[2, 2]]]}]
    assert count(step).uncounted == listed
    with UndoLog() as undo:
        register_formula(custom_op, lambda x: 2 * len(x) ** 3, undo)
        counted = count(step)
        assert (counted.model, counted.uncounted) == (2 * (64 + 64 + 8), [])
    assert count(step).uncounted == listed


def test_a_formula_given_to_torch_serves_too(custom_op):
    register_flop_formula(custom_op)(lambda shape, out_shape: 2 * shape[0] ** 3)
    try:
        assert count(lambda: custom_op(torch.ones(4, 4))).model == 128
    finally:
        del flop_registry[custom_op]


def test_a_solver_is_listed():
    assert [each["op"] for each in count(lambda: torch.linalg.qr(torch.eye(3))).uncounted] == ["aten::linalg_qr"]


def test_work_on_threads_that_the_step_starts_or_feeds():
    layer, (x,) = nn.Linear(16, 16), tensors("cpu", (4, 16))
    with ThreadPoolExecutor(1) as earlier:
        earlier.submit(int).result()

        def step():
            thread = threading.Thread(target=backward_of(layer, x))
            thread.start()
            thread.join()
            earlier.submit(layer, x).result()
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(layer, [x] * 3))

        assert count(step).by_module == {"Linear": (2 + 1 + 3) * ONE_PRODUCT}
        assert earlier.submit(torch._C._len_torch_dispatch_stack).result() == 0


def test_work_on_an_unrelated_thread_is_left_out():
    (x,), go, done = tensors("cpu", (1, 1, 4, 4)), threading.Event(), threading.Event()

    def unrelated():
        go.wait()
        nn.functional.scaled_dot_product_attention(x @ x, x, x)
        done.set()

    threading.Thread(target=unrelated).start()
    assert count(lambda: (go.set(), done.wait(60))).model == 0
    assert done.is_set()


def test_an_unrelated_thread_notices_nothing():
    compiler, (x,), seen = CompileCounter(), tensors("cpu", (4, 16)), []
    compiled = torch.compile(lambda x: x.sin(), backend=compiler)
    methods = threading.Thread.start, ThreadPoolExecutor.submit
    go, done = threading.Event(), threading.Event()

    def unrelated():
        go.wait()
        compiled(x)
        seen.extend([threading.Thread.start, ThreadPoolExecutor.submit])
        done.set()

    threading.Thread(target=unrelated).start()
    count(lambda: (go.set(), done.wait(60)))
    assert (tuple(seen), compiler.frame_count) == (methods, 1)


def test_a_count_inside_a_count_adds_to_both():
    x, weight = tensors("cpu", (4, 16), (16, 16))
    inner = []
    outer = count(lambda: (x @ weight, inner.append(count(lambda: x @ weight))))
    assert (outer.model, inner[0].model) == (2 * ONE_PRODUCT, ONE_PRODUCT)


def test_a_compiled_module_is_counted_and_still_compiles_afterwards():
    compiler, (x,) = CompileCounter(), tensors("cpu", (4, 16))
    compiled = torch.compile(block("cpu"), backend=compiler, fullgraph=True)
    assert count(lambda: compiled(x)).by_module == {"Sequential.0": ONE_PRODUCT}
    assert compiler.frame_count == 0
    compiled(x)
    assert count(lambda: compiled(x)).model == ONE_PRODUCT
    compiled(x)
    assert compiler.frame_count == 1


def test_only_the_branch_that_runs_counts():
    x, weight = tensors("cpu", (4, 16), (16, 16))
    for taken, products in [(True, 1), (False, 2)]:
        branches = lambda x: x @ weight, lambda x: x @ weight @ weight
        counted = count(lambda: torch.cond(torch.tensor(taken), *branches, (x,)))  # noqa: B023
        assert (counted.model, counted.uncounted) == (products * ONE_PRODUCT, [])


def test_function_transforms_and_fake_tensors():
    x, weight = tensors("cpu", (3, 4, 16), (16, 16))
    per_sample = torch.vmap(torch.func.grad(lambda weight, x: (x @ weight).tanh().sum()), (None, 0))
    assert count(lambda: per_sample(weight, x)).model == 3 * 2 * ONE_PRODUCT
    with torch._subclasses.FakeTensorMode():
        assert count(backward_of(block("cpu"), torch.ones(4, 16))).model == 2 * ONE_PRODUCT


def test_counting_changes_no_result_and_leaves_nothing_behind():
    def state():
        kernels = torch._C._dispatch_dump("aten::scaled_dot_product_attention")
        modes = torch._C._len_torch_dispatch_stack(), torch.autograd.is_multithreading_enabled()
        return (
            kernels,
            modes,
            threading.Thread.start,
            ThreadPoolExecutor.submit,
            gc.get_freeze_count(),
            gc.get_threshold(),
        )

    def gradients():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32)
        backward_of(lambda: layer(torch.randn(4, 1, 16)).square())()
        return [parameter.grad for parameter in layer.parameters()]

    gc.unfreeze()
    before, counted = state(), []
    count(lambda: counted.extend(gradients()))
    with pytest.raises(ZeroDivisionError):
        count(lambda: 1 / 0)
    assert state() == before
    torch.testing.assert_close(counted, gradients(), rtol=0, atol=0)


def test_what_is_not_a_function_is_refused():
    with pytest.raises(TypeError, match="lambda"):
        count(torch.ones(2))


@on_each_device
def test_routing_that_depends_on_data(device):
    experts = nn.ModuleList(nn.Linear(16, 16, device=device) for _ in range(4))
    router, (x,) = nn.Linear(16, 4, device=device), tensors(device, (10, 16))

    def forward():
        chosen = router(x).topk(2).indices
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            is_chosen = (chosen == number).any(1)
            if is_chosen.any():
                out.index_add_(0, is_chosen.nonzero()[:, 0], expert(x[is_chosen]))
        return out

    counted = count(forward)
    assert counted.model == 2 * 10 * 16 * (4 + 2 * 16)
    assert counted.notes == ([ASSUMED_ROUTING] if device == "meta" else [])


def test_values_on_meta_are_those_on_the_cpu():
    def program(device):
        source = torch.tensor([3, 1, 2, 0])
        order = source.to(device, copy=True)
        source.zero_()
        grid = torch.arange(12, device=device).view(3, 4)
        earlier = grid + 1
        grid.T[1:3] *= 2
        filled = torch.empty(4, device=device).fill_(1.5)
        results = grid[:, order].cumsum(1), earlier, grid[grid > 5], filled, order.sort().indices, order.unique()
        results += grid[:, [-1, 0]], grid[[True, False, True]], torch.tensor([[1, 2]], device=device) * 2
        return [each.tolist() for each in results], int(grid.sum()), torch.equal(grid, earlier)

    with on_meta():
        assert program("meta") == program("cpu")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda known, unknown: known.normal_(),
        lambda known, unknown: known[:1].copy_(unknown[:1]),
        lambda known, unknown: torch.add(unknown, 1, out=known),
        lambda known, unknown: known.add_(unknown),
        lambda known, unknown: torch._foreach_add_([known], [unknown]),
    ],
)
def test_a_value_that_meets_an_unknown_one_is_never_made_up(spoil):
    with counting():
        known, unknown = torch.ones(2, 1, 1, 1, device="meta"), torch.empty(2, 1, 1, 1, device="meta")
        assert known.sum().item() == 2
        spoil(known, unknown)
        with pytest.raises(RuntimeError, match="with on_meta"):
            known.sum().item()


def test_memoised_results_tell_scalars_and_layouts_apart():
    def layouts():
        x = torch.empty(2, 3, dtype=torch.int32, device="meta")
        results = x + 1, x + 1.0, x + True, x.T.contiguous().T + 1, x.sum(0), x.sum(1), x.sum(dtype=torch.int32)
        return [(each.shape, each.stride(), each.dtype) for each in results]

    expected = layouts()
    with counting():
        assert layouts() == layouts() == expected
