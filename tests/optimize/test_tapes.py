"""A tape gives what its kernel gives, and a kernel that a tape cannot repeat gets none."""

import ctypes
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from runner import api
from runner.optimize.compile import taping
from runner.optimize.ops.declaration import declaration_of, register
from runner.optimize.ops.tapes import Tapes
from runner.torch_private import launches
from runner.undo import UndoLog

OUTSIDE = torch.ones(4, 6)


def counted(kernel):
    def counting(*args):
        counting.runs += 1
        return kernel(*args)

    counting.runs = 0
    return counting, Tapes(counting, "cpu")


def busy(x, others, scale, bias):
    both = x.new_empty((2, 4, 4))
    for half, other in zip(both, others, strict=True):
        torch.mm(x[:, 1:], other.T.contiguous()[1:], out=half)
    largest, where = (both * scale).flatten(1).max(1)
    return [both.mul_(2)[1], largest if bias is None else largest + bias, where, x.new_empty(0), x.T.reshape(-1)]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_later_calls_skip_the_kernel_and_give_its_results(context):
    counting, tapes = counted(busy)
    torch.manual_seed(0)
    with context():
        for scale, rows in [(0.5, 4), (3.0, 4), (0.5, 8)] * 4:
            args = (torch.randn(rows, 6)[:: rows // 4], [torch.randn(4, 6), torch.randn(3, 4, 6)[2]], scale, None)
            torch.testing.assert_close(tapes(*args), busy(*args), rtol=0, atol=0)
    assert counting.runs == 3 * 2


def test_arguments_that_overlapped_must_overlap_again():
    counting, tapes = counted(lambda first, second: first - 2 * second)
    x, y = torch.randn(2, 8).unbind()
    for pair in [(x, x), (x, x), (y, y), (x, y)]:
        torch.testing.assert_close(tapes(*pair), pair[0] - 2 * pair[1])
    assert counting.runs == 3


@pytest.mark.parametrize(
    "kernel", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + OUTSIDE, lambda x: x.clone().t_()]
)
def test_what_cannot_be_repeated_runs_each_time(kernel):
    counting, tapes = counted(kernel)
    for x in torch.randn(4, 4, 6):
        torch.testing.assert_close(tapes(x), kernel(x))
    assert counting.runs == 4


def test_a_tape_holds_no_tensor():
    tapes, x = Tapes(lambda x: (x + 1).sin(), "cpu"), torch.ones(4)
    storages = [weakref.ref(each.untyped_storage()) for each in (x, tapes(x), tapes(x), tapes(x))]
    del x
    assert [storage() for storage in storages] == [None] * 4


def test_only_a_call_that_nothing_watches_takes_the_shortcut():
    with torch.library._scoped_library("mfu_test_tapes", "DEF") as library, UndoLog() as undo:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CompositeExplicitAutograd")
        op, one = torch.ops.mfu_test_tapes.twice.default, torch.ones(1)
        table = {op: "known"}
        launches.take_shortcut(op, lambda args: 3 * args[0] if len(args[0]) == 1 else None, undo)
        assert (op(one), table[op]) == (2, "known")
        with torch.no_grad():
            assert (op(one), op(x=one), op(torch.ones(2))[0]) == (3, 2, 2)
            with torch.profiler.profile():
                assert op(one) == 2
            with launches.mode_calling(lambda seen, *_: torch.tensor(float(seen is op))):
                found = op(one)
            assert found == 1
            undo.unwind()
            assert op(one) == 2


def test_a_launch_from_a_tape_is_the_one_that_triton_makes(monkeypatch):
    """Through Triton's own launcher, down to stand-ins for its functions in C."""
    nvidia = pytest.importorskip("triton.backends.nvidia.driver")
    if not hasattr(nvidia, "make_tensordesc_arg"):
        pytest.skip("this Triton has no TMA descriptors")
    from triton.tools.tensor_descriptor import TensorDescriptor

    launched, launcher = [], object.__new__(nvidia.CudaLauncher)
    tiles = {"swizzle": 3, "elem_size": 4, "elem_type": 7, "block_size": [4, 4], "fp4_padded": False}
    signature = {"tiles": "tensordesc<fp32[4, 4]>", "more": ("*fp32", "i32"), "FLAG": "constexpr"}
    names = ["global_scratch", "profile_scratch"]
    vars(launcher).update({f"{name}_{what}": 0 for name in names for what in ("size", "align")})
    vars(launcher).update(launch_cooperative_grid=0, launch_pdl=0, arg_annotations=[], kernel_signature=b"")
    launcher.launch = nvidia.wrap_handle_tensordesc(lambda *args: launched.append(args), signature, [tiles])
    fills = SimpleNamespace(fill_tma_descriptor=lambda *args: args, fill_tma_descriptor_tiled=lambda *args: args)
    driver = SimpleNamespace(utils=fills, get_current_device=lambda: 0, get_current_stream=lambda _: len(launched) % 2)
    built = SimpleNamespace(run=launcher, function=1, packed_metadata=(4, 1, 0))

    def run(_, *args, grid, warmup, FLAG):
        launcher(*grid, 1, driver.get_current_stream(0), 1, built.packed_metadata, None, None, None, *args, FLAG)
        return built

    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr("triton.JITFunction.run", run)
    jitted = nvidia.triton.JITFunction(_kernel_signature)

    def kernel(x):
        jitted[2, 3](TensorDescriptor.from_tensor(x[4:], [4, 4]), (x[1], 5), FLAG=True)
        return x.new_empty(1)

    def plain(calls):
        leaves = tree_leaves([list(each) if isinstance(each, torch.Size) else each for each in tree_leaves(calls)])
        return [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in leaves]

    counting, tapes = counted(kernel)
    for x in torch.empty(4, 8, 4):
        launched.clear()
        kernel(x), kernel(x), tapes(x), tapes(x)
        assert plain(launched[2:]) == plain(launched[:2])
    assert counting.runs == 2


GENERATED = """
def call(args):
    rows, x, weight = args
    args.clear()
    buffer = empty_strided_cuda((rows, 3), (3, 1), torch.float32)
    extern_kernels.mm(x, reinterpret_tensor(weight, (4, 3), (1, 4), 0), out=buffer)
    del x
    doubling.run(buffer, 3 * rows, stream=get_raw_stream(0))
    return (reinterpret_tensor(buffer, (3, rows), (1, 3), 0), weight, rows, None)
"""


class CachingAutotuner:
    """As Inductor's: its launcher also takes addresses."""

    def __init__(self):
        self.runs, self.triton_interpret, self.launchers = 0, False, [self.launch]

    def launch(self, address, count, stream):
        values = (ctypes.c_float * count).from_address(address)
        values[:] = [2 * each for each in values]

    def run(self, tensor, count, stream):
        self.runs += 1
        self.launch(tensor.data_ptr(), count, stream)


def generated(source=GENERATED):
    scope = {"torch": torch, "extern_kernels": torch, "doubling": CachingAutotuner(), "get_raw_stream": int}
    scope["empty_strided_cuda"] = lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
    exec(source, scope | {"reinterpret_tensor": launches.reinterpreter()}, found := {})
    return found["call"], scope["doubling"]


@torch.no_grad()
def test_generated_code_runs_from_a_tape_for_each_size():
    call, kernel = generated()
    taped = taping.TapedCode(call, "cpu")
    for rows in (2, 5) * 4:
        args = [rows, x := torch.randn(rows, 4), weight := torch.randn(3, 4)]
        result, same, *rest = taped(args)
        torch.testing.assert_close(result, 2 * weight @ x.T)
        assert (same is weight, rest, args, result._base) == (True, [rows, None], [], None)
    assert kernel.runs == 2 * 2
    for other in (torch.randn(4, 5).T, torch.randn(21)[1:].view(5, 4)):
        torch.testing.assert_close(taped([5, other, weight])[0], 2 * weight @ other.T)
    assert kernel.runs == 2 * 2 + 2


def test_generated_code_that_does_anything_else_gets_no_tape():
    others = [GENERATED.replace("del x", line) for line in ("cpp_fused_0(x)", "torch.cuda.Stream()", "print(x)")]
    assert [taping.is_understood(generated(each)[0]) for each in (GENERATED, *others)] == [True, False, False, False]


def _kernel_signature(tiles, more, FLAG):
    pass


@pytest.mark.cuda
def test_our_kernels_give_the_same_bits_from_their_tapes():
    from runner.optimize.rewrites.ops import DECLARED, attention, experts, linears, norms

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernels are Hopper's")

    def cases():
        def new(*shape):
            return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

        heads, x = list(new(2, 200, 3, 4, 64).permute(2, 0, 3, 1, 4)), new(384, 256)
        choices = torch.rand(384, 4, device="cuda").topk(2).indices
        yield attention.flash_attention, (heads, [], new(2, 1, 200, 200) > -1, False, 0.1, None, 0.0, [], None)
        yield linears.activated_matmul, (x, [new(512, 256)], [], new(512), "gelu", [], 0.0)
        parameters = [None, None, x[:1], None]
        yield norms.residual_norm, (x[None], new(1, 384, 256), x.dtype, parameters, [], 0.0, True, 0.0, 1e-5)
        yield experts.experts_matmuls, (x, choices, new(384, 2), new(4, 512, 256), new(4, 256, 256), "silu")

    with UndoLog() as undo, torch.no_grad():
        for declared in DECLARED:
            register(declared, undo)
        for turn in range(4):
            for op, args in cases():
                expected = declaration_of(op).kernel_for("cuda")(*args)
                with pytest.MonkeyPatch.context() as patch:
                    if turn > 1:
                        patch.delattr("triton.JITFunction.run")
                    assert torch.equal(op(*args)[0], expected[0])


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_blocks_give_the_same_gradients_from_their_tapes(kind, monkeypatch):
    """With dropout, padding and lengths that change and come again."""
    import transformers

    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 3, "vocab_size": 512}
    if kind == "qwen3_moe":
        sizes |= {"num_key_value_heads": 2, "head_dim": 64, "moe_intermediate_size": 256, "num_experts": 8}
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    record = api.optimization_of(api.optimize(model, fuse_from=1, graphs=False, quiet=True))
    taped, codes = taping.TapedCode.__call__, set()

    def noted(code, args):
        codes.add(code)
        return taped(code, args)

    def grads(length, call):
        monkeypatch.setattr(taping.TapedCode, "__call__", call)
        torch.manual_seed(length)
        ids, mask = torch.randint(512, (2, length), device="cuda"), torch.ones(2, length, device="cuda")
        mask[0, -9:] = 0
        loss = model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    try:
        for length in (192, 200, 136, 200):
            grads(length, noted)
            for found, expected in zip(grads(length, noted), grads(length, lambda c, args: c._call(args)), strict=True):
                # Atomic sums come in any order.
                assert (found - expected).float().norm() <= 2**-7 * expected.float().norm()
    finally:
        record.undo()
    assert sum(any(code._tapes.values()) for code in codes) >= 4
