"""The pages in real Chromium."""

import pytest

from runner.__main__ import main
from tests.report.pages import drawn, linked
from tests.results import samples
from tests.results.samples import case, compiled, count, five, operator, profiled_case, write_run, write_sweep

MARKUP = "<img src=x onerror=document.title=1></script>\"'&amp;"


def column(table, index):
    return table.locator(f"tbody td:nth-child({index})").all_text_contents()


def test_a_run_opens_with_three_findings_and_draws_its_charts(visit, tmp_path):
    page = visit("report", write_run(tmp_path / "run", profiled_case(compile=compiled()), code="generated = 1"))
    assert page.locator("section").first.locator(".findings li").count() == 3
    # Peak, five losses and achieved; the step, mm and attention; five processes' three samples and median.
    charts = {"From peak to achieved": 7, "Roofline": 3, "Samples": 20, "FLOPs by module": 2, "Timeline": 2}
    assert drawn(page) == charts
    peak, achieved = (page.locator(f"figure rect.{kind}").first.bounding_box() for kind in ("bound", "measured"))
    assert achieved["width"] / peak["width"] == pytest.approx(0.4, abs=0.01)


def test_the_timeline_leads_to_the_generated_code(visit, tmp_path):
    page = visit("report", write_run(tmp_path / "run", profiled_case(), code="generated = 1 < 2"))
    code = page.get_by_text("generated = 1 < 2")
    assert not code.is_visible()
    page.locator("figure a rect").click()
    code.wait_for(state="visible", timeout=10_000)


def test_bounds_do_not_look_like_measurements(visit, tmp_path):
    cases = profiled_case(role="stand_in"), case("full", role="bound_only", flops=count())
    page = visit("report", write_run(tmp_path / "run", *cases, kind="cpu"))
    look = "nodes => nodes.map(getComputedStyle).map(style => [style.color, style.fontStyle, style.borderTopStyle])"
    stand_in, bound = page.eval_on_selector_all(".figures", look)
    assert all(ours != theirs for ours, theirs in zip(stand_in, bound, strict=True))
    roofline = page.locator("figure", has_text="Roofline BOUND on chip1")
    assert (roofline.locator("circle.bound").count(), roofline.locator("circle.measured").count()) == (2, 0)


def test_a_table_sorts_by_value_with_unknowns_last(visit, tmp_path):
    times = {10: 9e-4, 9: None, 2: 2e-3, 1: 5e-6}
    no_matrix_work = count(model=0, by_dtype={}, hardware_by_dtype={}, unavoidable_bytes=10**6)
    cases = (operator("add", size, time and five(time), flops=no_matrix_work) for size, time in times.items())
    page = visit("report", write_run(tmp_path / "run", *cases))
    assert drawn(page)["Operators with no matrix work"] == 3
    table = page.locator("table").first
    table.get_by_text("time", exact=True).click()
    assert column(table, 2) == ["5.00 µs", "900 µs", "2.00 ms", "-"]
    table.get_by_text("time", exact=True).click()
    assert column(table, 2) == ["2.00 ms", "900 µs", "5.00 µs", "-"]
    table.get_by_text("case", exact=True).click()
    assert column(table, 1) == [f"add bf16 {size}" for size in (1, 2, 9, 10)]


def test_a_sweeps_heat_map_is_darkest_at_its_best_point(visit, tmp_path):
    def cases(batch, dtype):
        return [case(seconds=five((2 if dtype == "fp16" else 2.2) / batch), tokens=1000)]

    page = visit("report", write_sweep(tmp_path / "sweep", {"batch": [1, 2, 4], "dtype": ["bf16", "fp16"]}, cases))
    assert page.locator(".findings b").all_text_contents()[:2] == [
        "batch=4 dtype=fp16 is the best point",
        "batch matters most: 4.00x",
    ]
    shade = (
        "cells => cells.map(cell => [cell.textContent, getComputedStyle(cell).backgroundColor.match(/[\\d.]+/g)[3]])"
    )
    by_shade = sorted(page.eval_on_selector_all("td[style]", shade), key=lambda cell: float(cell[1]))
    assert [words for words, _ in by_shade] == ["455", "500", "909", "1,000", "1,818", "2,000"]


def test_no_time_is_shown_under_the_name_of_a_chip_that_was_not_there(visit, tmp_path):
    axes = {"batch": [1, 2], "soc": ["absent1", "absent2"]}
    page = visit("report", write_sweep(tmp_path / "sweep", axes, lambda *_: [profiled_case()]))
    maps = page.locator("section", has_text="Heat maps").locator("details")
    named = {each.locator("summary").text_content(): "absent" in each.text_content() for each in maps.all()}
    assert named == {
        "MEASURED on Chip One: tokens/s by batch": False,
        "MEASURED on Chip One: MFU by batch": False,
        "BOUND, not measured: least step time by batch and soc": True,
    }
    assert "absent" not in page.locator(".findings").text_content()


def test_a_comparison_draws_its_intervals(visit, tmp_path):
    a, b = write_run(tmp_path / "a", profiled_case()), write_run(tmp_path / "b", profiled_case(attention=0.205))
    page = visit("compare", a, b)
    assert page.locator(".findings b").first.text_content() == "model is slower: 1.50x the time"
    assert drawn(page) == {"Ratios with their intervals": 2, "Samples of model": 40}


@pytest.mark.parametrize("verb", [["report", "0"], ["report", "."], ["compare", "0", "1"]])
def test_names_holding_markup_stay_text(visit, tmp_path, verb):
    def cases(value):
        named = profiled_case(MARKUP, compile=compiled(breaks=[{"reason": MARKUP, "where": value, "count": 1}]))
        named["flops"]["by_module"] = {f"Net.{MARKUP}": 10**14}
        named["profile"]["operators"][0]["name"] = MARKUP
        return [named]

    device = {"kind": MARKUP, "name": MARKUP + "\ud800"}
    sweep = write_sweep(tmp_path / "sweep", {"key<b>": [MARKUP, "<b>"]}, cases, code=MARKUP, device=device)
    page = visit(verb[0], *(sweep / name for name in verb[1:]))
    assert page.locator("img, script, td b, th b, svg b").count() == 1
    assert MARKUP in page.locator("td").all_text_contents()


def test_a_comparison_links_to_both_runs_and_is_not_green_for_less_work(visit, tmp_path):
    a = write_run(tmp_path / "a #1", profiled_case())
    b = write_run(tmp_path / "b", profiled_case(attention=0.03, tokens=500, work={"batch": 2}))
    assert (main(["report", str(a)]), main(["archive", str(b)])) == (0, 0)
    page = visit("compare", a, tmp_path / "b.zip")
    assert page.locator(".findings b").first.text_content() == "model is slower: 0.62x the tokens/s"
    assert page.locator(".good").count() == 0
    assert linked(page.locator("td a")) == [a / "report.html", tmp_path / "b.zip"]


def test_a_listing_that_is_cut_leads_to_the_whole_file(visit, tmp_path):
    run, name = write_run(tmp_path / "run", profiled_case(), code="x = 1\n" * 60_000), "2_compile/events/1"
    listing = visit("report", run).locator("details", has_text="x = 1")
    assert "the first 300 kB of 360 kB" in listing.locator("p").text_content()
    assert linked(listing.locator("a")) == [run / name / "inductor_output.py"]
    assert main(["archive", str(run)]) == 0
    assert f"{name}/inductor_output.py in the archive" in visit("report", tmp_path / "run.zip").content()


def test_a_case_that_was_never_timed_is_not_headed_measured(visit, tmp_path):
    sweep = write_sweep(tmp_path / "sweep", {"n": [1]}, lambda _: [case(flops=count())])
    assert visit("report", sweep / "0").locator("h2").first.text_content() == "Bound, not measured: model"
    assert "measured" not in visit("report", sweep).locator("td").all_text_contents()


def test_no_two_modules_share_a_label(visit, tmp_path):
    deep = "a_long_name_of_a_block.0.another_long_name.projection"
    paths = ["encoder.0", "decoder.0", "encoder.0.mlp", "decoder.0.mlp", f"encoder.{deep}", f"decoder.{deep}"]
    flops = count(by_module={f"Net.{path}": 10**13 for path in paths})
    page = visit("report", write_run(tmp_path / "run", profiled_case(flops=flops)))
    labels = page.locator("figure", has_text="FLOPs by module").locator(".lanes span").all_text_contents()
    assert labels == [path.replace("0", "*") for path in paths]


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        (["Sequential.0", "Sequential.2"], ["Sequential.*"]),
        (["Actor.head", "Critic.head"], ["Actor.head", "Critic.head"]),
    ],
)
def test_a_label_keeps_the_models_name_where_it_is_needed(visit, tmp_path, paths, labels):
    flops = count(by_module=dict.fromkeys(paths, 10**13))
    page = visit("report", write_run(tmp_path / "run", profiled_case(flops=flops)))
    assert page.locator("figure", has_text="FLOPs by module").locator(".lanes span").all_text_contents() == labels


def tooltips(page, title, marks="circle"):
    return page.locator("figure", has_text=title).locator(f"{marks} title").all_text_contents()


def widths(page, title):
    bars = page.locator("figure", has_text=title).locator("rect")
    return bars.evaluate_all("bars => bars.map(bar => bar.getBoundingClientRect().width)")


def test_each_step_of_a_script_has_its_own_mfu(visit, tmp_path):
    script = samples.job([0.25, 0.5, 0.25], [10**14, 10**14, 5 * 10**13])
    script["steps"][2] |= {"estimated": True, "number": 9}
    page = visit("report", write_run(tmp_path / "run", script))
    chart = page.locator("figure", has_text="MFU over the steps")
    assert tooltips(page, "MFU over the steps") == ["step 1: 40.0%", "step 2: 20.0%", "step 9: 20.0%"]
    assert tooltips(page, "MFU over the steps", "circle.hollow") == ["step 9: 20.0%"]
    assert "all steps: 25.0%" in chart.text_content()
    for dot, label in zip(chart.locator("circle").all(), ("40%", "20%", "20%"), strict=True):
        ours, axis = dot.bounding_box(), chart.locator(".lanes").get_by_text(label, exact=True).bounding_box()
        assert ours["y"] + ours["height"] / 2 == pytest.approx(axis["y"] + axis["height"] / 2, abs=1.5)


def test_one_stall_among_many_steps_shows(visit, tmp_path):
    seconds = [2.5 if step == 1234 else 0.25 for step in range(2000)]
    page = visit("report", write_run(tmp_path / "run", samples.job(seconds)))
    assert tooltips(page, "MFU over the steps", "circle.loss") == ["the slowest of steps 1,231 to 1,240: 4.0%"]
    assert drawn(page)["MFU over the steps"] == 201


def test_steps_with_no_peak_or_no_count_show_what_is_known(visit, tmp_path):
    page = visit("report", write_run(tmp_path / "cpu", samples.job([1, 2]), kind="cpu"))
    assert tooltips(page, "FLOP/s over the steps") == ["step 1: 100 TFLOP/s", "step 2: 50.0 TFLOP/s"]
    page = visit("report", write_run(tmp_path / "uncounted", samples.job([1, 2]) | {"flops": None}))
    assert tooltips(page, "Step time over the steps") == ["step 1: 1.00 s", "step 2: 2.00 s"]


@pytest.mark.parametrize(("number", "rows"), [(4, 4), (13, 12), (512, 12)])
def test_the_ranks_show_the_straggler(visit, tmp_path, number, rows):
    page = visit("report", write_run(tmp_path / "run", profiled_case(ranks=samples.ranks(number, slow=2))))
    names = page.locator("figure", has_text="Time by rank").locator(".lanes span").all_text_contents()
    assert len(set(names)) == rows
    slow, bars = names.index("rank 2, straggler"), widths(page, "Time by rank")
    assert [bar / bars[-3] for bar in bars[3 * slow : 3 * slow + 3]] == pytest.approx([2, 0.1, 0.4], abs=0.01)
    if number > rows:
        assert drawn(page)["Own time of every rank"] == number
        assert tooltips(page, "Own time of every rank", "circle.bad") == ["rank 2: 210 ms"]


def test_time_and_memory_by_module(visit, tmp_path):
    page = visit("report", write_run(tmp_path / "run", samples.attributed_case()))
    mlp, *others = widths(page, "Time by module")
    assert [bar / mlp for bar in others] == pytest.approx([1 / 3, 2 / 3, 0.5, 0.5], abs=0.01)
    row = page.locator("details", has_text="Time of every module").locator("tbody tr").first.locator("td")
    assert row.all_text_contents() == ["layers.*.mlp", "150 ms", "60.0%", "50.0 ms", "100 ms", "-", "400 TFLOP/s"]
    assert tooltips(page, "Memory at the peak", "rect") == ["weights: 25.0%", "optimizer: 50.0%", "activations: 25.0%"]
    assert tooltips(page, "Activations by module", "rect") == ["layers.*.mlp: 3.00 GiB", "lm_head: 1.00 GiB"]


def test_a_finding_gives_its_seconds_place_and_fix(visit, tmp_path):
    finding = {"cause": "mine", "message": "Slow", "advice": "Call `f(a<b)`.", "seconds": 0.02, "where": "lm_head"}
    folder = write_run(tmp_path / "run", profiled_case(findings=[finding | {"fix": ["a=[1,2]"]}]), findings=[])
    card = visit("report", folder).locator(".findings li")
    assert card.locator("code").all_text_contents() == ["f(a<b)", "'a=[1,2]'"]
    assert card.locator("small").text_content() == "A fix may save 20.0 ms per step, in lm_head"


def test_a_history_marks_the_commit_and_leads_to_its_run(visit, tmp_path):
    runs = samples.write_history(tmp_path / "runs", *(case(seconds=five(time)) for time in (1, 1, 1.25, 1.25, 1)))
    for arguments in ([runs], sorted(runs.iterdir())):
        page = visit("report", *arguments)
        assert page.locator(".findings b").all_text_contents() == [
            "model got slower at 0303030: 1.25x the time",
            "model got faster at 0505050: 0.80x the time",
        ]
        assert drawn(page) == {"model: step time": 5}
        assert linked(page.locator("a:has(circle.bad)")) == [runs / "run96/result.json"]
