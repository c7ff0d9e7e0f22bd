"""Every kind of page can be read on a phone and on a desk, in light and in dark."""

import pytest

from tests.results import samples
from tests.results.samples import case, compiled, count, five, operator, write_run, write_sweep

KERNEL = "void at::native::vectorized_elementwise_kernel<8,at::native::CUDAFunctor_add<c10::BFloat16>>"

# For each piece of visible text: its size, its contrast by WCAG 2, and whether it lies within its card.
TEXTS = """() => {
    const channels = (colour) => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
    const over = (top, under) => under.map((value, index) => top[index] * top[3] + value * (1 - top[3]));
    const behind = (node) =>
        node ? over(channels(getComputedStyle(node).backgroundColor), behind(node.parentElement)) : [255, 255, 255];
    const linear = (value) => (value <= 10.3 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    const light = (colour) => 0.05 + [0.2126, 0.7152, 0.0722].reduce((sum, w, i) => sum + w * linear(colour[i]), 0);
    const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const node = walker.currentNode.parentElement, words = walker.currentNode.data.trim(), range = new Range();
        range.selectNode(walker.currentNode);
        const box = range.getBoundingClientRect(), style = getComputedStyle(node);
        if (!words || !box.width || node.closest("pre")) continue;
        const card = (node.closest(".card") ?? document.body).getBoundingClientRect();
        const bar = node.matches("text.inside") && channels(getComputedStyle(node.previousElementSibling).fill);
        const ink = light(channels(node.closest("svg") ? style.fill : style.color));
        const ground = light(bar || behind(node));
        found.push({
            words, height: box.height, contrast: Math.max(ink / ground, ground / ink), ground: ground - 0.05,
            inside: box.left >= card.left && box.right <= card.right,
        });
    }
    return found;
}"""


COVERED_NAMES = """() => [...document.querySelectorAll(".lanes span")].filter(name => {
    const ours = name.getBoundingClientRect();
    return [...name.closest(".chart").querySelectorAll(".marks > *")].map(mark => mark.getBoundingClientRect())
        .some(box => box.left < ours.right && ours.left < box.right && box.top < ours.bottom && ours.top < box.bottom);
}).map(name => name.textContent)"""


def model(**facts):
    built = samples.attributed_case(compile=compiled(), **facts)
    built["profile"]["kernels"][0]["name"] = built["profile"]["operators"][0]["name"] = KERNEL
    return built


def run(folder):
    return "report", write_run(folder / "run", model(), code="generated = 1")


def stand_in(folder):
    cases = model(role="stand_in"), case("full", role="bound_only", flops=count())
    return "report", write_run(folder / "run", *cases, kind="cpu")


def suite(folder):
    facts = {"flops": count(), "baseline_seconds": five(2), "peak_memory": 2**30}
    return "report", write_run(folder / "run", *(operator("mm", 10**n, five(n), **facts) for n in (1, 2, 3)))


def sweep(folder):
    axes = {"workload.batch": [1, 2], "compile.strategy": ["regional", "whole"], "benchmark.mode": ["operator"]}
    facts = {"baseline_seconds": five(2), "energy": 100}
    return "report", write_sweep(folder / "sweep", axes, lambda batch, *_: [model(other=batch / 10, **facts)])


def script(folder):
    wall = {"seconds": 900, "steps": 1000, "parts": {"start_up": 100, "steps": 500, "checkpoint": 300}}
    seconds = [5 if step == 700 else 0.5 for step in range(1000)]
    return "report", write_run(folder / "run", samples.job(seconds, job=wall, ranks=samples.ranks(128, slow=127)))


def history(folder):
    cases = (model(other=0.05 if day < 11 else 0.1) for day in range(12))
    return "report", samples.write_history(folder / "runs", *cases)


def comparison(folder):
    return "compare", write_run(folder / "a", model()), write_run(folder / "b", model(tokens=500, other=0.01))


@pytest.mark.parametrize("command", [run, stand_in, suite, sweep, script, history, comparison])
def test_all_text_is_large_enough_in_sight_and_clear_of_its_ground(visit, tmp_path, command):
    page = visit(*command(tmp_path))
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    for width, scheme in ((390, "dark"), (390, "light"), (1280, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        texts = page.evaluate(TEXTS)
        assert len(texts) > 50
        assert [text for text in texts if text["height"] < 11 or text["contrast"] < 4.5 or not text["inside"]] == []
        assert page.evaluate(COVERED_NAMES) == []
        assert (texts[0]["ground"] < 0.1) == (scheme == "dark")
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_on_a_phone_each_figure_of_a_wide_table_is_labelled_and_still_sorts(visit, tmp_path):
    page = visit(*suite(tmp_path))
    page.set_viewport_size({"width": 390, "height": 800})
    table = page.locator("table").first
    for _ in range(2):
        table.get_by_role("button", name="time", exact=True).click()
    cell = table.locator("td.number").first
    assert (cell.evaluate("cell => getComputedStyle(cell, '::before').content"), cell.text_content()) == (
        '"time"',
        "3.00 s",
    )
