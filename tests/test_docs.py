"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w+) (run|file=\S+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]
TUTORIAL = ROOT / "docs/tutorial.md"


def name_of(page):
    return str(page.relative_to(ROOT))


def run_examples(page, tmp_path):
    """It gives what they printed."""
    printed = []
    environment = {**os.environ, "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    for language, action, code in BLOCK.findall(page.read_text()):
        if action == "run":
            command = [sys.executable, "-c", code] if language == "python" else ["bash", "-euo", "pipefail", "-c", code]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
            printed.append(done.stdout)
        else:
            path = tmp_path / action.removeprefix("file=")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
    return "".join(printed)


@pytest.mark.parametrize("page", [page for page in WITH_EXAMPLES if page != TUTORIAL], ids=name_of)
def test_examples(page, tmp_path):
    run_examples(page, tmp_path)


def test_the_tutorial_finds_the_cause_and_proves_the_fix(tmp_path):
    verdict = run_examples(TUTORIAL, tmp_path)
    before = json.loads((tmp_path / "before/result.json").read_text())
    case = before["cases"][0]
    assert case["findings"][0]["cause"] == next(iter(case["profile"]["idle"])) == "input_wait"
    # The loader's own operators count once, as the wait.
    assert case["profile"]["split"]["other"] < case["profile"]["modules"]["(data loader)"]["seconds"] / 2
    assert re.search(r"\b1 faster\b", verdict)


def commands_in(text):
    blocks = re.findall(r"^```(?:sh|python)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [line.partition("#")[0].rstrip() for block in blocks for line in block.splitlines()]


def test_the_chinese_readme_has_the_commands_of_the_english_pages():
    readme, chinese, ascend = ((ROOT / name).read_text() for name in ("README.md", "README.zh.md", "docs/ascend.md"))
    first_contact = ascend.partition("## First contact")[2].partition("\n## ")[0]
    assert "make first-contact" in commands_in(first_contact)
    assert commands_in(chinese) == commands_in(readme) + commands_in(first_contact)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
