import logging
import sys
import threading
import types

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from runner.errors import InputError
from runner.flops.formulas.matmuls import matmul
from runner.pipeline import UndoLog
from runner.stages.flops import Work, count, formula_for, hooks_installed, register_formula
from tests.flops.devices import backward_of

KERNELS = """
import torch

def unseen(a, b):
    return torch.from_numpy(a.detach().numpy() @ b.detach().numpy())

def seen(a, b):
    return a @ b

def twice(a, b):
    return unseen(unseen(a, b), b)

def broken(a, b):
    raise KeyError("the user's own")

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return unseen(a, b)

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return torch.from_numpy(gradient.numpy() @ b.detach().numpy().T), None

product = Product.apply

class Tools:
    scale = 1

    def method(self, a, b):
        return unseen(a, b)

    @staticmethod
    def static(a, b):
        return unseen(a, b)

    @classmethod
    def of_class(cls, a, b):
        return cls.scale

class MoreTools(Tools):
    scale = 2
"""
A, B, FLOPS = torch.ones(2, 4), torch.ones(4, 4), 2 * 2 * 4 * 4


@pytest.fixture
def undo():
    with UndoLog() as log:
        yield log


@pytest.fixture
def new_module(undo):
    def make(name, source):
        undo.set_item(sys.modules, name, types.ModuleType(name))
        exec(source, vars(sys.modules[name]))
        return sys.modules[name]

    return make


@pytest.fixture
def kernels(new_module):
    return new_module("hooked_kernels", KERNELS)


def ranges_of(work):
    with torch.profiler.profile() as profile:
        work()
    return [event.name for event in profile.events() if event.name[0].isdigit()]


def test_a_hook_counts_what_the_dispatcher_never_sees(kernels, undo):
    assert count(lambda: kernels.unseen(A, B)).model == 0

    @formula_for("hooked_kernels:unseen", undo=undo)
    def formula(a, b):
        return 2 * a.numel() * b.shape[1]

    counted = count(lambda: kernels.unseen(A, b=B))
    assert (counted.by_dtype, counted.by_operator["unseen"].calls) == ({"fp32": FLOPS}, 1)


def test_aliases_are_hooked_and_put_back(kernels, new_module, undo):
    original = kernels.unseen
    early = new_module("early_user", "from hooked_kernels import unseen as renamed")
    register_formula("hooked_kernels:unseen", matmul, undo)
    with hooks_installed():
        assert count(lambda: early.renamed(A, B)).model == FLOPS
        late = new_module("late_user", "from hooked_kernels import unseen\nclass Layer: kernel = unseen")
        hook = late.unseen
        assert late.Layer.kernel is hook is not original
        kept = types.SimpleNamespace(kernel=hook)
    assert {kernels.unseen, early.renamed, late.unseen, late.Layer.kernel} == {original}
    # Nobody's object is rewritten. The hook that it keeps only passes the call on.
    assert kept.kernel is hook
    assert ranges_of(lambda: kept.kernel(A, B)) == []


def test_installing_again_changes_nothing(kernels, undo):
    register_formula("hooked_kernels:unseen", matmul, undo)
    with hooks_installed():
        hook = kernels.unseen
        with hooks_installed():
            assert kernels.unseen is hook
        assert count(lambda: kernels.unseen(A, B)).model == FLOPS
        assert kernels.unseen is hook


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("hooked_kernels:unsen", "Did you mean 'unseen'"),
        ("no_such_package:kernel", "Cannot import no_such_package"),
        ("hooked_kernels:Tools.scale", "not a function"),
        ("hooked_kernels:Tools", "one of its methods"),
        ("builtins:str.join", "Name a Python function that calls it"),
    ],
)
def test_a_bad_target_is_an_error_and_rolls_back(kernels, undo, target, message):
    original = kernels.unseen
    register_formula("hooked_kernels:unseen", matmul, undo)
    register_formula(target, matmul, undo)
    with pytest.raises(InputError, match=message):
        count(int)
    assert kernels.unseen is original


def test_a_built_in_target_is_skipped_while_its_package_is_absent():
    with hooks_installed() as hooks:
        assert hooks.skipped["flash_attn:flash_attn_func"] == "flash_attn is not installed"


def test_a_built_in_hook_reaches_the_module_that_defines_the_function(new_module):
    inner = new_module("flash_attn.interface", "def flash_attn_func(q, k, v, causal=False): return q")
    new_module("flash_attn", "").flash_attn_func = inner.flash_attn_func
    q = torch.ones(1, 8, 2, 16)
    assert count(lambda: inner.flash_attn_func(q, q, q, causal=True)).model == 4_608


def test_methods_of_each_kind(kernels, undo):
    before = dict(vars(kernels.Tools))
    register_formula("hooked_kernels:Tools.method", lambda self, a, b: 1, undo)
    register_formula("hooked_kernels:Tools.static", lambda a, b: 10, undo)
    register_formula("hooked_kernels:Tools.of_class", lambda a, b: 100, undo)
    tools, scales = kernels.MoreTools(), []
    assert count(lambda: (tools.method(A, B), tools.static(A, B), scales.append(tools.of_class(A, B)))).model == 111
    assert (scales, dict(vars(kernels.Tools))) == ([2], before)


def test_nested_targets_count_once_on_each_thread(kernels, undo):
    register_formula("hooked_kernels:unseen", matmul, undo)
    register_formula("hooked_kernels:twice", lambda a, b: 2 * matmul(a, b), undo)
    assert count(lambda: kernels.twice(A, B)).model == 2 * FLOPS
    inside, may_leave = threading.Event(), threading.Event()
    kernels.waits = lambda: (inside.set(), may_leave.wait(60))
    register_formula("hooked_kernels:waits", lambda: 1, undo)

    def step():
        thread = threading.Thread(target=kernels.waits)
        thread.start()
        inside.wait(60)
        kernels.unseen(A, B)
        may_leave.set()
        thread.join()

    assert count(step).model == FLOPS + 1


def test_a_users_formula_overrides_ours(kernels, undo):
    with undo.scope() as inner:
        register_formula("aten::mm", lambda a, b: 7, inner)
        assert count(lambda: A @ B).model == 7
    register_formula("hooked_kernels:seen", lambda a, b: 5, undo)
    assert count(lambda: kernels.seen(A, B)).model == 5
    assert count(backward_of(lambda: kernels.seen(A.clone().requires_grad_(), B))).model == 5 + FLOPS


def test_a_backward_pass_that_nobody_sees_is_counted_or_listed(kernels, undo):
    step = backward_of(lambda: kernels.product(A.clone().requires_grad_(), B))
    register_formula("hooked_kernels:Product.apply", matmul, undo)
    counted = count(step)
    assert (counted.model, [each["op"] for each in counted.uncounted]) == (FLOPS, ["Product.apply_backward"])
    register_formula("hooked_kernels:Product.apply", lambda a, b: Work(FLOPS, backward=Work(FLOPS)), undo)
    counted = count(step)
    assert (counted.by_phase, counted.uncounted) == ({"forward": FLOPS, "backward": FLOPS}, [])
    assert "apply" not in vars(kernels.Product)


@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: None, lambda: -1, lambda: "12", lambda: float("nan")])
def test_a_failing_formula_never_breaks_the_call(kernels, undo, caplog, answer):
    register_formula("hooked_kernels:unseen", lambda a, b: answer(), undo)
    results, counts = [], []

    def step():
        results.extend(kernels.unseen(A, B) for _ in range(3))

    with caplog.at_level(logging.WARNING):
        assert ranges_of(lambda: counts.append(count(step))) == []
    assert counts[0].uncounted == [{"op": "unseen", "calls": 3, "shapes": [[[2, 4], [4, 4]]]}]
    assert len([record for record in caplog.records if "unseen" in record.getMessage()]) == 1
    assert all(torch.equal(result, A @ B) for result in results)


def test_each_counted_call_has_a_range(kernels, undo):
    register_formula("hooked_kernels:seen", matmul, undo)
    q = torch.ones(1, 2, 8, 16, requires_grad=True)
    attend = backward_of(torch.nn.functional.scaled_dot_product_attention, q, q, q)
    assert ranges_of(lambda: count(lambda: (kernels.seen(A, B), (A @ B).relu(), attend()))) == [
        f"{FLOPS}-seen",
        f"{FLOPS}-aten::mm",
        "8192-aten::scaled_dot_product_attention",
        "16384-aten::scaled_dot_product_attention_backward",
    ]


def test_a_range_closes_when_the_call_raises(kernels, undo):
    register_formula("hooked_kernels:broken", matmul, undo)
    with hooks_installed(), torch.profiler.profile() as profile:
        with pytest.raises(KeyError, match="the user's own") as kept_alive:
            kernels.broken(A, B)
        A.exp()
    events = {event.name: event.time_range for event in profile.events()}
    assert events[f"{FLOPS}-broken"].end <= events["aten::exp"].start, kept_alive


def test_hooks_add_no_graph_break(kernels, undo):
    register_formula("hooked_kernels:seen", matmul, undo)
    compiler = CompileCounter()
    with hooks_installed():
        compiled = torch.compile(lambda a, b: kernels.seen(a.sin(), b).cos(), backend=compiler, fullgraph=True)
        torch.testing.assert_close(compiled(A, B), (A.sin() @ B).cos())
    assert (compiler.frame_count, compiler.op_count) == (1, 3)


TRITON = """
import torch
import triton
import triton.language as tl

@triton.jit
def multiply(a, b):
    return tl.dot(a, b)

@triton.autotune([triton.Config({}, num_warps=1), triton.Config({}, num_warps=2)], key=[])
@triton.jit
def square(x, out, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(out + at, multiply(tl.load(x + at), tl.load(x + at)))

@triton.jit
def double(x):
    tl.store(x, 2 * tl.load(x))

def step(device):
    x, out = torch.ones(2, 16, 16, device=device)
    square[(1,)](x, out, 16)
    double[(1,)](out)
    return out
"""


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_triton_launches(tmp_path, undo, device):
    from runner.targets import load_module

    (path := tmp_path / "launches.py").write_text(TRITON)
    module = load_module(str(path))
    assert [each["op"] for each in count(lambda: module.step(device)).uncounted] == ["triton:square"]
    register_formula(f"{path}:square", lambda x, out, side: 2 * side**3, undo)
    counted = count(lambda: module.step(device))
    assert (counted.model, counted.uncounted) == (2 * 16**3, [])
    assert module.step("cuda")[0, :2].tolist() == [32, 16]
