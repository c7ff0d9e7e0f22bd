"""A page as one HTML file that needs nothing else: its charts are SVG, and its one script sorts tables."""

import hashlib
import shlex
from base64 import b64encode
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, Template

from runner.report.blocks import DIFF_TONES, Page, printable
from runner.report.links import REPORT, Links
from runner.report.run_page import run_page
from runner.report.sweep_page import sweep_page
from runner.results.reader import Stored, open_stored
from runner.results.store import write_text
from runner.units import UNKNOWN, seconds

TEMPLATES = Path(__file__).with_name("templates")


def write_report(folder: Path) -> Path:
    """Of the run or sweep that has just been written to `folder`."""
    with open_stored(folder, analyse_points=False) as stored:
        write_text(folder / REPORT, as_html(page_of(stored, folder)))
    return folder / REPORT


def page_of(stored: Stored, folder: Path) -> Page:
    """`folder` is where the page will lie."""
    return sweep_page(stored, Links(folder)) if stored.is_sweep else run_page(stored.runs[0], Links(folder))


def as_html(page: Page) -> str:
    return printable(_template().render(page=page))


@cache
def _template() -> Template:
    style, script = ((TEMPLATES / f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    # The page's security policy lets this script run, and no other.
    script_hash = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    known: dict[str, object] = {
        "style": style,
        "script": script,
        "script_hash": script_hash,
        "diff_tones": DIFF_TONES,
        "unknown": UNKNOWN,
    }
    known |= {"seconds": seconds, "command_line": shlex.join}
    environment = Environment(loader=FileSystemLoader(TEMPLATES), autoescape=True, trim_blocks=True, auto_reload=False)
    return environment.get_template("page.html", globals=known)
