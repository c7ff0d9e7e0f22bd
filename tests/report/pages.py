"""Reading a page that is open in the browser."""

from pathlib import Path
from urllib.parse import unquote, urlparse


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


def linked(links):
    """The files that the browser would open."""
    urls = links.evaluate_all("links => links.map(link => new URL(link.getAttribute('href'), location).href)")
    return [Path(unquote(urlparse(url).path)) for url in urls]
