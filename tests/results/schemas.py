"""The JSON Schemas in runner/results/schemas/. `python -m tests.results.schemas` writes them from the types."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path

import msgspec

from runner import dtypes
from runner.results import manifests, presets, provenance, records, result
from runner.results.store import FORMAT

SCHEMAS = Path(result.__file__).with_name("schemas")
TYPES = {
    "result": result.Result,
    "sweep": manifests.SweepManifest,
    "summary": manifests.Summary,
    "manifest": manifests.ArchiveManifest,
}


def schema(kind):
    return json.loads((SCHEMAS / f"{kind}.json").read_text())


def from_types(kind):
    generated = msgspec.json.schema(TYPES[kind])
    definitions = generated["$defs"]
    for name, definition in definitions.items():
        del definition["title"]
        definition["properties"].pop("extra", None)
        for field, text in _docstrings(name):
            definition["properties"].get(field, {})["description"] = text
    root = definitions[TYPES[kind].__name__]
    root["required"].insert(0, "format")
    root["properties"]["format"] = {"const": FORMAT}
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"{kind}.json, format {FORMAT}"}
    return head | generated


def _docstrings(class_name):
    """Of a class's fields, inherited ones too. Python keeps none of them at run time."""
    module = next(
        each for each in (result, records, presets, manifests, dtypes, provenance) if hasattr(each, class_name)
    )
    for owner in getattr(module, class_name).__mro__:
        body = [] if owner.__module__ == "builtins" else ast.parse(inspect.getsource(owner)).body[0].body
        for pair in pairwise(body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    yield name, text


def _laid_out(whole):
    """A line for each type, and under it one for each of its fields."""

    def opened(mapping, last):
        return json.dumps({key: value for key, value in mapping.items() if key != last})[:-1] + f', "{last}": {{\n'

    def fields(definition):
        return ",\n".join(f'    "{name}": {json.dumps(each)}' for name, each in definition["properties"].items())

    types = (f'  "{name}": {opened(each, "properties")}{fields(each)}}}}}' for name, each in whole["$defs"].items())
    return opened(whole, "$defs") + ",\n".join(types) + "\n}}\n"


if __name__ == "__main__":
    for kind in TYPES:
        (SCHEMAS / f"{kind}.json").write_text(_laid_out(from_types(kind)))
