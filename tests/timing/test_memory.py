import pytest
import torch

from runner.devices.detect import find_kind
from runner.timing.memory import peak_memory

MEBIBYTE = 2**20
pytestmark = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def mebibytes(count, kind):
    return torch.empty(count * MEBIBYTE, dtype=torch.uint8, device=kind)


def about(count, kind):
    """A GPU's allocator may hand out a block that is up to 1 MiB too large. An optimizer keeps a few scalars."""
    return pytest.approx(count * MEBIBYTE, abs=MEBIBYTE if kind == "cuda" else 64)


def test_what_a_plain_callable_holds_and_takes_is_counted(kind):
    held, _unrelated = mebibytes(2, kind), mebibytes(16, kind)

    def step():
        torch.cat([held] * 2)
        torch.cat([held] * 3)

    assert [peak_memory(find_kind(kind)(), step) for _ in range(3)] == [about(2 + 6, kind)] * 3


@pytest.mark.parametrize(("before", "after", "expected"), [(2, 6, 8 + 2), (2, 14, 14)])
def test_an_older_tensor_counts_until_it_is_freed(kind, before, after, expected):
    state = [mebibytes(8, kind)]

    def step():
        mebibytes(before, kind)
        state.clear()
        mebibytes(after, kind)

    assert peak_memory(find_kind(kind)(), step) == about(expected, kind)


def test_gradients_and_optimizer_state_are_held(kind):
    weight = torch.zeros(MEBIBYTE, device=kind, requires_grad=True)
    weight.grad, optimizer = torch.zeros_like(weight), torch.optim.SGD([weight], momentum=0.9, foreach=False)
    optimizer.step()
    assert peak_memory(find_kind(kind)(), optimizer.step) == about(3 * 4, kind)


def test_compiled_code_is_counted_too(kind):
    x, compiled = torch.ones(MEBIBYTE, device=kind), torch.compile(lambda x: x.sin().cos() * 2, dynamic=False)
    compiled(x)
    assert peak_memory(find_kind(kind)(), lambda: compiled(x)) == about(2 * 4, kind)


def test_tensors_with_no_memory_of_their_own_are_passed_over(kind):
    held = [mebibytes(1, kind), torch.nn.LazyLinear(4), torch.empty(MEBIBYTE, device="meta")]
    torch.vmap(lambda row: held.append(row) or row)(held[0][:4])
    assert peak_memory(find_kind(kind)(), lambda: held) == MEBIBYTE
