import pytest

from runner.analysis.attention import has_dense_mask
from runner.analysis.findings import top_findings
from runner.results.reader import open_stored
from tests.results import samples
from tests.results.samples import compiled, count, five, operator, profiled_case

CALL = "  x = torch.ops.aten._scaled_dot_product_{}.default(q, reinterpret_tensor(k, (1, 8), (8, 1), 0), v, {})\n"


@pytest.fixture
def stored(tmp_path):
    def store(*cases, **fields):
        with open_stored(samples.write_run(tmp_path / "run", *cases, **fields)) as opened:
            return opened.runs[0]

    return store


@pytest.fixture
def headlines(stored):
    return lambda *cases, **fields: [finding.message for finding in top_findings(stored(*cases, **fields).record)]


def test_the_three_largest_losses_come_first(headlines):
    # At the ceiling, attention's 20 TFLOP need 25 ms, so it wastes 55 of 250; other kernels waste 50, idling 20.
    assert headlines(profiled_case(matmul=0.1, idle=0.02)) == [
        "Attention takes 32% of the step for 20% of its FLOPs",
        "Elementwise and other non-matmul kernels take 20% of the step",
        "The device waits for the host for 8% of the step",
    ]


def test_a_dense_mask_is_named(headlines):
    found = headlines(profiled_case(attention=0.1, other=0.03), code=CALL.format("efficient_attention", "buf5, True"))
    assert found[0] == "Attention takes 40% of the step and runs with a dense mask"


@pytest.mark.parametrize(
    ("kernel", "rest", "masked"),
    [
        ("efficient_attention", "reinterpret_tensor(buf5, (4, 4), (4, 1), 0), True, scale=0.125", True),
        ("efficient_attention", "None, True, 0.0, True, scale=0.125", False),
        ("flash_attention", "0.0, True, scale=0.125", False),
        ("flash_attention_for_cpu", "attn_mask=buf5, scale=0.25", True),
        ("flash_attention_for_cpu", "scale=0.25", False),
        ("flash_attention_backward", "buf4, buf5, buf3", False),
    ],
)
def test_a_mask_is_read_from_the_call(stored, kernel, rest, masked):
    """The argument orders are those of torch's schemas for these operators."""
    run = stored(profiled_case(), code=CALL.format(kernel, rest))
    assert has_dense_mask(run.record.cases[0], run.record, run) is masked


def test_graph_breaks_are_summed_by_line(headlines):
    places = (("/src/model.py:88", 7), ("/src/model.py:88", 5), ("/src/loss.py:3", 1))
    breaks = [{"reason": "print", "where": where, "count": number} for where, number in places]
    assert (
        headlines(profiled_case(compile=compiled(breaks=breaks)))[0]
        == "12 graph breaks at model.py:88, and 1 elsewhere"
    )


def test_doubts_about_the_figures_come_before_speed(headlines):
    doubtful = profiled_case(
        cpu_fallbacks=["aten::sort"],
        flops=count(uncounted=[{"op": "mine::gemm"}]),
        compile=compiled(compiled=False, reason="the recompile limit was hit"),
    )
    assert headlines(doubtful) == [
        "1 operator fell back to the CPU",
        "The FLOPs of 1 operator are not counted",
        "model: the timed code is not compiled",
    ]


def test_a_stand_ins_findings_say_so(headlines):
    full = samples.case("full", role="bound_only", flops=count(), size={"state_bytes": 10**11})
    assert headlines(profiled_case(role="stand_in"), full, kind="cpu") == [
        "The full-size model was not measured",
        "Bound: full does not fit on one chip1",
        "Stand-in: Attention takes 32% of the step for 20% of its FLOPs",
    ]


def test_a_suite_names_what_lost_to_the_reference(stored):
    cases = [
        operator("add", size, five(time), baseline_seconds=five(1)) for size, time in ((1, 2), (2, 1.25), (3, 0.5))
    ]
    first = top_findings(stored(*cases).record)[0]
    assert first.message == "2 cases of 3 ran slower than the eager reference"
    assert first.advice == "The worst is add bf16 1, at 0.50x."


def test_a_dense_mask_is_known_from_the_count_and_not_from_a_note(stored):
    run = stored(profiled_case(flops=count(has_dense_mask=True)), profiled_case(flops=count(notes=["a dense mask"])))
    record = samples.record(*run.result["cases"])
    assert [has_dense_mask(case, record, run) for case in record.cases] == [True, False]


def test_a_cases_findings_are_stored_with_the_most_seconds_first(stored):
    breaks = [{"reason": "print", "where": "/src/model.py:88", "count": 1}]
    case = profiled_case(matmul=0.1, idle=0.02, compile=compiled(breaks=breaks), seconds=samples.timing(0.25))
    findings = stored(case).result["cases"][0]["findings"]
    assert [(each["cause"], each["seconds"], each["where"], each["fix"]) for each in findings] == [
        ("slow_attention", pytest.approx(0.055), None, None),
        ("memory_bound_kernels", pytest.approx(0.05), "add_kernel", None),
        ("host_bound", pytest.approx(0.02), None, None),
        ("graph_break", None, "/src/model.py:88", None),
        ("one_process", None, None, ["repeats=5"]),
        ("largest_module", None, "layers.*.mlp", None),
    ]


@pytest.mark.parametrize(("strategy", "fix"), [("whole", ["compile.strategy=regional"]), ("regional", None)])
def test_a_fix_is_not_what_the_run_already_has(stored, strategy, fix):
    case = profiled_case(flops=count(has_dense_mask=True), compile=compiled(strategy=strategy))
    first = stored(case).record.cases[0].findings[0]
    assert (first.cause, first.fix) == ("dense_mask", fix)


def test_a_doubt_that_a_stand_in_shares_with_its_model_is_shown_once(headlines):
    flops = count(uncounted=[{"op": "mine::gemm"}])
    found = headlines(profiled_case(role="stand_in", flops=flops), samples.case(role="bound_only", flops=flops))
    assert found[:2] == ["The FLOPs of 1 operator are not counted", "The full-size model was not measured"]


def test_throttling_costs_the_matrix_kernels_what_the_clock_fell(stored):
    telemetry = {"clock_hz": 1.5e9, "least_clock_hz": 1.4e9, "most_clock_hz": 2e9, "throttling": ["power cap"]}
    findings = stored(profiled_case(matmul=0.1, idle=0.02, telemetry=telemetry)).record.cases[0].findings
    # The matmuls take 100 ms, and attention 80.
    assert next(each.seconds for each in findings if each.cause == "throttling") == pytest.approx(0.18 / 4)


def test_a_scripts_recompiles_are_spread_over_its_steps(stored):
    job = {"seconds": 60, "steps": 100, "recompiles": 4, "recompile_seconds": 31}
    first = stored(profiled_case(job=job, work={"kind": "script"})).record.cases[0].findings[0]
    # Without compiling, those four steps would take a second.
    assert (first.message, first.seconds) == ("4 steps compiled again, for 50% of the wall time", pytest.approx(0.3))


def test_our_own_attention_has_no_dense_mask(stored):
    code = "x = torch.ops.mfu_runner.flash_attention.default(q)"
    run = stored(profiled_case(flops=count(has_dense_mask=True)), code=code)
    assert not has_dense_mask(run.record.cases[0], run.record, run)
