"""The pages in real Chromium."""

import pytest

from runner.__main__ import main
from tests.report.pages import drawn, linked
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
