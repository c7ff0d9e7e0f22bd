"""No module outside `runner.torch_private` reaches a private name of torch."""

import ast
import re
from pathlib import Path

import runner

ROOT = Path(runner.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch[.:][\w.:]+", str(node.value)):
            names = [node.value.replace(":", ".")]
        else:
            continue
        yield from (name for name in names if name.startswith("torch.") and any(map(is_private, name.split("."))))


def test_the_search_finds_each_form():
    source = "import torch._dynamo\nfrom torch.utils import _pytree\ntorch._C\nload('torch.fx:_x')\ntorch.__version__"
    assert len(set(private_uses(source))) == 4


def test_private_names_stand_in_one_package():
    files = [*ROOT.rglob("*.py"), *(ROOT / "stages").rglob("*.py")]
    outside = [file for file in files if "torch_private" not in file.parts]
    assert len(outside) > 100
    assert {(file.name, name) for file in outside for name in private_uses(file.read_text())} == set()
