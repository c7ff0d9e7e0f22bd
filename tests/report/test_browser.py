"""The pages in real Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from runner.__main__ import main
from tests.results.samples import case, compiled, count, five, operator, profiled_case, write_run, write_sweep

MARKUP = "<img src=x onerror=document.title=1></script>\"'&amp;"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Runs a verb and opens its page, which lies apart from the run. It may log nothing and fetch nothing."""
    page, problems, file = browser.new_page(viewport={"width": 1280, "height": 900}), [], tmp_path / "page.html"
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))

    def open_page(*arguments):
        assert main([*map(str, arguments), "-o", str(file)]) == 0
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []


def drawn(page):
    """For each chart, by title: how many of its marks take up room inside it."""
    return dict(
        page.eval_on_selector_all(
            "figure",
            """figures => figures.map(figure => {
                const chart = figure.querySelector("svg").getBoundingClientRect();
                const inside = [...figure.querySelectorAll(".marks rect, .marks circle")]
                    .map(mark => mark.getBoundingClientRect())
                    .filter(box => box.width && box.height && box.left >= chart.left && box.right <= chart.right
                        && box.top >= chart.top && box.bottom <= chart.bottom);
                return [figure.querySelector("h3").textContent, inside.length];
            })""",
        )
    )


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


def test_a_charts_text_keeps_its_size_and_stays_in_its_card_on_a_phone(visit, tmp_path):
    page = visit("report", write_run(tmp_path / "run", profiled_case(compile=compiled()), code="generated = 1"))
    page.set_viewport_size({"width": 390, "height": 800})
    texts = page.eval_on_selector_all(
        "figure svg text",
        """texts => texts.map(text => [text.getBoundingClientRect(), text.closest("figure").getBoundingClientRect()])
            .filter(([box]) => box.width)
            .map(([box, card]) => [box.height, box.left >= card.left && box.right <= card.right])""",
    )
    assert len(texts) > 20
    assert all(height >= 11 and is_inside for height, is_inside in texts)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
