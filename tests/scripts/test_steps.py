"""Loops of many forms, measured in this process. Their FLOPs are worked out by hand."""

import itertools
import random
import time
import tracemalloc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from runner import api
from runner.errors import InputError
from runner.flops import counter
from runner.pipeline.watch import Watch
from runner.scripts import history, watcher
from runner.torch_private.process import compile_counts
from tests.scripts.programs import gpt

WIDTH = 16
LAYER = 2 * WIDTH * WIDTH
"""One row through one layer, or one of its two gradients."""


@pytest.fixture
def measure(tmp_path):
    numbers = itertools.count()

    def run(loop, *overrides, **options):
        with api.measure(tmp_path / str(next(numbers)), overrides, **options) as result:
            loop()
        return result

    return run


@pytest.fixture
def case_of(measure):
    def run(*args, **options):
        result = measure(*args, **options)
        assert result["status"] == "ok", result["error"]
        return result["cases"][0]

    return run


def layer():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def rows(count=4):
    return torch.randn(count, WIDTH)


def flops_of(case):
    return {step["flops"] for step in case["steps"]}


def train(steps=12, each=lambda step: None, batches=None):
    model = layer()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in zip(range(1, steps + 1), batches or iter(rows, None), strict=False):
        model(batch).sum().backward()
        optimizer.step()
        each(step)


def test_the_record_adds_up_and_nothing_is_left_behind(measure, tmp_path):
    measure(train)
    watch = Watch()
    case = measure(train)["cases"][0]
    assert watch.leaks() == []
    assert case["flops"]["model"] == 4 * 2 * LAYER
    assert case["job"]["steps"] == 12 and case["job"]["flops"] == 12 * 4 * 2 * LAYER
    assert sum(case["job"]["parts"].values()) == pytest.approx(case["job"]["seconds"])
    # The first step warms up, two are counted, and two are profiled.
    assert [step["number"] for step in case["steps"]] == [3, 5, 7, 9, 10, 11, 12]
    mean = case["seconds"]["mean"]
    assert sum(case["losses"].values()) + case["of_ceiling"] * mean == pytest.approx(mean)
    assert (tmp_path / "1/report.html").exists() and (tmp_path / "1/2_workload" / case["profile"]["trace"]).exists()


def test_accumulation_and_two_optimizers_make_one_step(case_of):
    def loop():
        model = nn.Sequential(layer(), layer())
        optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in model]
        for _ in range(10):
            for _ in range(12):
                model(rows()).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    case = case_of(loop)
    assert case["job"]["steps"] == 10
    assert flops_of(case) == {12 * 4 * 5 * LAYER}


def test_a_gan_steps_with_its_generator(case_of):
    def loop():
        generator, critic = layer(), nn.Sequential(layer())
        of_generator, of_critic = (torch.optim.SGD(each.parameters(), 0.01) for each in (generator, critic))
        for _ in range(14):
            fake = generator(rows())
            (critic(rows()) - critic(fake.detach())).sum().backward()
            of_critic.step()
            critic(fake).sum().backward()
            of_generator.step()

    assert flops_of(case_of(loop)) == {4 * LAYER * (3 + 2 + 1 + 3)}


def test_a_teacher_is_part_of_the_step_and_an_evaluation_is_not(case_of):
    def loop():
        teacher, student = nn.Sequential(layer(), layer()).eval(), layer()
        optimizer = torch.optim.SGD(student.parameters(), 0.01)
        for _ in range(12):
            with torch.no_grad():
                target = teacher(batch := rows())
            (student.train()(batch) - target).sum().backward()
            optimizer.step()
            with torch.inference_mode():
                student.eval()(rows(100))
                time.sleep(0.03)

    case = case_of(loop)
    assert flops_of(case) == {4 * 4 * LAYER}
    assert case["job"]["parts"]["evaluation"] >= 12 * 0.03


def test_an_optimizer_that_steps_inside_the_backward_pass(case_of):
    def loop():
        model = nn.Sequential(layer(), layer())
        optimizers = {weight: torch.optim.SGD([weight], 0.01) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        for _ in range(10):
            model(rows()).sum().backward()

    case = case_of(loop)
    assert (case["job"]["steps"], flops_of(case)) == (10, {4 * 5 * LAYER})


def test_a_loop_with_no_module_and_no_optimizer(case_of):
    def loop():
        weight = torch.randn(WIDTH, WIDTH, requires_grad=True)
        for _ in range(10):
            (rows() @ weight).sum().backward()

    case = case_of(loop)
    assert (case["job"]["ends_at"], case["job"]["steps"], flops_of(case)) == ("backward", 10, {4 * 2 * LAYER})


def test_model_calls_are_the_steps_where_nothing_trains(case_of):
    sizes = [random.Random(step).randrange(1, 50) for step in range(30)]

    def loop():
        model = layer().eval()
        with torch.inference_mode():
            for size in sizes:
                nn.Softmax(-1)(model(rows(size)))

    case = case_of(loop)
    assert case["job"]["steps"] == 30 and len(case["steps"]) > 15
    assert all(step["flops"] == sizes[step["number"] - 1] * LAYER for step in case["steps"])


def sample(model):
    with torch.no_grad():
        return model(model(model(rows())))


def test_a_named_function_is_the_step(measure, case_of):
    def loop():
        model = layer()
        for _ in range(10):
            sample(model)

    case = case_of(loop, f"workload.step={__name__}:sample")
    assert flops_of(case) == {3 * 4 * LAYER}
    assert "smaple was not found" in measure(loop, "workload.step=smaple")["error"]["message"]


def test_a_short_last_batch_and_an_unfrozen_layer_are_followed(case_of):
    def loop():
        model = nn.Sequential(layer().requires_grad_(False), layer())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for epoch in range(6):
            model.requires_grad_(True) if epoch == 3 else None
            for batch in DataLoader(rows(19), 4):
                model(batch).sum().backward()
                optimizer.step()

    case = case_of(loop)
    truth = [size * LAYER * (3 if epoch < 3 else 5) for epoch in range(6) for size in (4, 4, 4, 4, 3)]
    assert len(case["steps"]) > 15
    assert all(step["flops"] == truth[step["number"] - 1] for step in case["steps"])
    assert case["job"]["flops"] == pytest.approx(sum(truth), rel=0.01)


def test_work_that_no_argument_shows_is_not_passed_off_as_known(case_of):
    class Choosy(nn.Linear):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0])

    def loop():
        torch.manual_seed(0)
        model = Choosy(WIDTH, WIDTH)
        for _ in range(60):
            model(rows(64))

    case = case_of(loop)
    assert flops_of(case) == {None} and "depends on values" in case["notes"][0]
    assert case["flops"]["model"] == pytest.approx(32 * LAYER, rel=0.15)


def test_the_wait_for_input_is_a_loss_and_a_finding(case_of):
    def slowly(batch):
        time.sleep(0.02)
        return torch.stack(batch)

    case = case_of(lambda: train(batches=DataLoader(rows(48), 4, collate_fn=slowly)))
    assert 0.02 <= case["losses"]["input_wait"] < case["seconds"]["mean"]
    assert "input_wait" in [finding["cause"] for finding in case["findings"]]


def test_steps_ends_the_block_and_the_callback_gets_figures(case_of, capsys):
    figures = []
    case = case_of(lambda: train(10**9), "workload.steps=7", "workload.every=0", callback=figures.append)
    assert len(case["steps"]) == 7
    assert [each["flops_per_second"] * each["seconds"] for each in figures] == pytest.approx([8 * LAYER] * len(figures))
    assert f"mfu-runner: step {figures[0]['step']}, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("owner", "name"), [(history.History, "catch_up"), (watcher, "describe_call"), (counter.Tally, "add")]
)
def test_a_fault_of_ours_ends_the_measuring_and_not_the_job(measure, monkeypatch, owner, name):
    taken = []
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    result = measure(lambda: train(each=taken.append))
    assert taken == list(range(1, 13))
    assert result["status"] == "failed" and "the job went on. ZeroDivisionError" in result["error"]["message"]


def test_an_error_of_the_job_passes_through_and_the_figures_are_kept(tmp_path):
    with pytest.raises(ZeroDivisionError), api.measure(tmp_path) as result:
        train(each=lambda step: 1 / (step - 9))
    assert result["status"] == "failed" and flops_of(result["cases"][0]) == {8 * LAYER}
    with pytest.raises(InputError, match="already holds a run"), api.measure(tmp_path):
        pass


def test_the_jobs_own_profiler_comes_first(case_of):
    schedule = torch.profiler.schedule(wait=5, warmup=1, active=2)

    def loop():
        with torch.profiler.profile(schedule=schedule) as profiler:
            train(8, lambda _: profiler.step())
        assert sum(event.name == "aten::linear" for event in profiler.events()) == 2
        train(8)

    assert case_of(loop)["profile"] is None


def test_memory_does_not_grow_with_the_steps(case_of, monkeypatch):
    monkeypatch.setattr(history, "MOST_STEPS", 50)
    monkeypatch.setattr(watcher, "MOST_UNREAD", 8)
    held = []

    def loop():
        model, batch = layer(), rows()
        for step in range(6001):
            model(batch)
            tracemalloc.start() if step == 1000 else None
            if step in (3000, 6000):
                ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/runner/scripts/*")])
                held.append(sum(trace.size for trace in ours.traces))
        tracemalloc.stop()

    case = case_of(loop)
    assert held[1] - held[0] < 3000 * 8
    assert case["seconds"]["count"] > 5980 and 35 <= len(case["steps"]) <= 50


@pytest.mark.parametrize("form", ["model", "in place", "blocks", "whole step"])
def test_compiled_code_is_counted_and_compiles_as_it_would(case_of, form):
    outcomes = []

    def loop():
        torch.compiler.reset()
        torch.manual_seed(0)
        before, model = compile_counts().compiles, gpt.Gpt()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(tokens):
            model(tokens).backward()
            optimizer.step()

        for module in {"in place": [model], "blocks": model.blocks}.get(form, []):
            module.compile(backend="aot_eager")
        model = torch.compile(model, backend="aot_eager", fullgraph=True) if form == "model" else model
        step = torch.compile(step, backend="aot_eager") if form == "whole step" else step
        for _ in range(9):
            step(gpt.get_batch(16, "cpu", 0))
        outcomes.append((gpt.digest(model, []), compile_counts().compiles - before))

    for run in (lambda loop: loop(), case_of):
        random.seed(0)
        case = run(loop)
    assert outcomes[0] == outcomes[1]
    assert (case["job"]["steps"], flops_of(case), case["flops"]["uncounted"]) == (9, {gpt.flops(16)}, [])


def test_code_compiled_in_one_block_is_counted_in_the_next(case_of):
    torch.compiler.reset()
    model = torch.compile(gpt.Gpt(), backend="aot_eager")
    for _ in range(2):
        case = case_of(lambda: [model(gpt.get_batch(16, "cpu", 0)).backward() for _ in range(8)])
        assert (flops_of(case), case["flops"]["uncounted"]) == ({gpt.flops(16)}, [])


def test_code_compiled_before_the_block_makes_a_lower_bound(case_of):
    torch.compiler.reset()
    model = torch.compile(layer(), backend="aot_eager")
    model(rows())
    before = compile_counts().compiles
    case = case_of(lambda: [model(rows()) for _ in range(8)])
    assert compile_counts().compiles == before
    assert case["mfu_is_lower_bound"] and flops_of(case) == {4 * LAYER}
