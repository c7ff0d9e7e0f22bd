"""CUDA graphs under `api.optimize`, against the same compiled code without them."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner import api
from runner.optimize.compile import replays
from runner.optimize.compile.replays import graphs_pay

WIDTH, STEPS = 64, 21


@pytest.fixture(autouse=True)
def _whatever_the_timing(monkeypatch):
    """Other processes on the card would change the choice."""
    monkeypatch.setattr(replays, "graphs_pay", lambda *_: True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, scale):
        return x + scale * self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, recomputes=False):
        states, scale = [x], x.mean(0, keepdim=True).expand_as(x)
        for block in self.blocks:
            states.append(
                checkpoint(block, states[-1], scale, use_reentrant=False) if recomputes else block(states[-1], scale)
            )
        return states


def plain(loss_of, _):
    loss_of().backward()


def accumulating(loss_of, _):
    for _ in range(2):
        loss_of().backward()


def interleaved(loss_of, _):
    first, second = loss_of(), loss_of()
    first.backward()
    (second + loss_of()).backward()


def retaining(loss_of, _):
    (loss := loss_of()).backward(retain_graph=True)
    other = loss_of()
    loss.backward()
    other.backward()


def evaluating(loss_of, model):
    with torch.no_grad():
        model.eval()
        loss_of()
    model.train()
    loss_of().backward()


def resized(loss_of, _):
    loss_of(rows=24).backward()


def recomputing(loss_of, _):
    loss_of(recomputes=True).backward()


def skipping_backward(loss_of, _):
    loss_of()
    loss_of().backward()


def partial_backward(loss_of, model):
    torch.autograd.grad(loss_of(), list(model.blocks[-1].parameters()))
    loss_of().backward()


def train(model, unusual, keeps):
    """Gives what the loop keeps: the weights, and in the steps that it `keeps` every hidden state and gradient."""
    kept, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.05)

    def loss_of(rows=32, **options):
        states = model(torch.randn(rows, WIDTH, device="cuda", requires_grad=True), **options)
        if step in keeps and torch.is_grad_enabled():
            kept.extend(state[1:].detach() for state in states)
            states[2].register_hook(kept.append)
        return states[-1].square().mean() + states[1].mean()

    torch.manual_seed(0)
    for step in range(STEPS):
        (unusual if step in (5, STEPS - 1) else plain)(loss_of, model)
        optimizer.step()
        kept.extend(weight.grad for weight in model.parameters() if step in keeps)
        optimizer.zero_grad()
    return [*kept, *model.parameters()]


def assert_same_without_graphs(run):
    pair = [model := Stack().cuda(), copy.deepcopy(model)]
    found = [run(api.optimize(each, graphs=each is model, quiet=True)) for each in pair]
    records = list(map(api.optimization_of, pair))
    for record in records:
        record.undo()
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert ["CUDA graphs" in str(record) for record in records] == [True, False]
    assert "record_stream" not in vars(torch.Tensor)


@pytest.mark.parametrize(
    ("grad_bytes", "follows_graphs", "longest"), [(10, False, 2), (10, True, 4), (100, False, 1), (100, True, 1)]
)
def test_graphs_that_cost_memory_need_a_slower_host(grad_bytes, follows_graphs, longest):
    assert max(each for each in (1, 2, 4, 8) if graphs_pay(each, 1.0, grad_bytes, 100, follows_graphs)) == longest


@pytest.mark.cuda
def test_a_block_is_timed_once_the_allocator_has_its_memory(monkeypatch):
    allocations, asked, timed = [], [], replays._timed

    def counted(*given):
        before = torch.cuda.memory_stats()["num_device_alloc"]
        outputs = timed(*given)
        allocations.append(torch.cuda.memory_stats()["num_device_alloc"] - before)
        return outputs

    monkeypatch.setattr(replays, "_timed", counted)
    monkeypatch.setattr(replays, "graphs_pay", lambda *given: asked.append(given))
    model, rows = api.optimize(Stack().cuda(), quiet=True), 2**16
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        model(torch.randn(rows, WIDTH, device="cuda", requires_grad=True))[-1].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    api.optimization_of(model).undo()
    [(_, _, grad_bytes, activation_bytes, _)] = asked
    assert min(allocations) == 0
    assert grad_bytes == sum(each.nbytes for each in model.blocks[0].parameters())
    # The hidden values and the result, in fp32.
    assert activation_bytes >= 4 * rows * (256 + WIDTH)


LOOPS = [accumulating, interleaved, retaining, evaluating, resized, recomputing, skipping_backward, partial_backward]


@pytest.mark.cuda
@pytest.mark.parametrize("keeps", [range(STEPS), (4, 18), ()], ids=["always", "twice", "never"])
@pytest.mark.parametrize("unusual", LOOPS)
def test_graphs_change_no_result(unusual, keeps):
    assert_same_without_graphs(lambda model: train(model, unusual, keeps))


@pytest.mark.cuda
@pytest.mark.parametrize("first_micro_batch", [0, 1, 2])
def test_gradients_accumulate_wherever_the_capture_falls(first_micro_batch):
    def run(model):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for batch in range(first_micro_batch, 12):
            model(torch.randn(32, WIDTH, device="cuda", requires_grad=True))[-1].square().mean().backward()
            if batch % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return list(model.parameters())

    assert_same_without_graphs(run)


@pytest.mark.cuda
@pytest.mark.parametrize("as_views", [False, True])
def test_ddp_reduces_and_accumulates_as_before(as_views):
    def run(model):
        torch.manual_seed(0)
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
        for batch in range(14):
            updates = batch < 6 or batch % 2
            with nullcontext() if updates else wrapped.no_sync():
                wrapped(torch.randn(32, WIDTH, device="cuda", requires_grad=True))[-1].square().mean().backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
        return list(model.parameters())

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_same_without_graphs(run)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.cuda
def test_a_gradient_that_another_stream_reads_is_not_overwritten():
    def run(model):
        side, copies = torch.cuda.Stream(), []

        def offload(weight):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(2_000_000)
                copies.append(weight.grad.clone())
            weight.grad.record_stream(side)
            weight.grad = None

        torch.manual_seed(0)
        for step in range(STEPS):
            if step == 5:
                model.blocks[-1].up.weight.register_post_accumulate_grad_hook(offload)
            model(torch.randn(32, WIDTH, device="cuda", requires_grad=True))[-1].square().mean().backward()
            model.zero_grad()
        torch.cuda.synchronize()
        return copies

    assert_same_without_graphs(run)


@pytest.mark.cuda
def test_a_plain_loop_copies_no_result():
    model, addresses = api.optimize(Stack().cuda(), quiet=True), set()
    for step in range(7):
        model(torch.randn(32, WIDTH, device="cuda", requires_grad=True))[-1].square().mean().backward()
        addresses |= {weight.grad.data_ptr() for weight in model.parameters() if step >= 3}
        model.zero_grad()
    links = api.optimization_of(model).replays._chain.links
    lent = [loan.lent is not None for link in links for loan in link.loans]
    copied_in = [sum(each.target is not None for each in link.inputs) for link in links]
    api.optimization_of(model).undo()
    assert all(lent) and len(addresses) == len(list(model.parameters()))
    assert copied_in == [2, 0, 0, 1, 0, 0]
