"""What only an asynchronous device can show."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from runner import api

pytestmark = pytest.mark.cuda
SIZE = 4096


class Model(torch.nn.Linear):
    def forward(self, x, attention_mask=None):
        for _ in range(8):
            x = super().forward(x)
        return x.sum()


@pytest.fixture
def step():
    model = Model(SIZE, SIZE, bias=False, device="cuda")
    x, mask = torch.zeros(SIZE // 2, SIZE, device="cuda"), torch.ones(2, 8, device="cuda", dtype=torch.int64)

    def take(optimizer):
        model(x, mask).backward()
        optimizer.step()

    return model, take


def test_steps_have_the_devices_time_and_nothing_waits_for_it(tmp_path, step, monkeypatch):
    model, take = step
    optimizer = torch.optim.SGD(model.parameters(), 0)
    take(optimizer)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(10):
        take(optimizer)
    torch.cuda.synchronize()
    bare = (time.perf_counter() - began) / 10

    def briefly(_):
        time.sleep(bare / 4)

    with api.measure(tmp_path, ["workload.profile=false"]) as result, monkeypatch.context() as patch:
        for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
            patch.setattr(owner, "synchronize", None)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in DataLoader(range(70), collate_fn=briefly):
                take(optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert result["status"] == "ok", result["error"]
    case = result["cases"][0]
    assert case["flops"]["model"] == (3 * 8 - 1) * SIZE**3
    assert case["seconds"]["median"] == pytest.approx(bare, rel=0.1)
    # The device works on while the host fetches.
    assert case["job"]["input_wait"] < bare / 20


def test_a_later_profile_still_sees_the_kernels(tmp_path, step):
    model, take = step
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with api.measure(tmp_path) as result:
        for _ in range(10):
            take(optimizer)
    with torch.profiler.profile() as profile:
        take(optimizer)
        torch.cuda.synchronize()
    seconds = sum(each.device_time for each in profile.events() if "gemm" in each.name or "nvjet" in each.name) / 1e6
    assert seconds == pytest.approx(result["cases"][0]["profile"]["split"]["matmul"], rel=0.2)


def test_a_job_can_capture_a_graph(tmp_path, step):
    model, take = step
    with api.measure(tmp_path) as result:
        optimizer, graph, stream = torch.optim.SGD(model.parameters(), 0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            for _ in range(5):
                take(optimizer)
        with torch.cuda.graph(graph, stream=stream):
            take(optimizer)
        graph.replay()
        torch.cuda.synchronize()
    assert result["status"] == "ok", result["error"]
