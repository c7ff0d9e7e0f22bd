"""Command-line overrides, from how people type them to how Hydra reads them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from runner.conf import GROUPS
from runner.config.quoting import quote, with_text_quoted
from runner.errors import InputError
from runner.masking import MASK, Secrets
from runner.results.mappings import as_label
from runner.yaml_files import MOST_DEPTH

MOST_POINTS = 100_000
TO_RUN_A_FILE = "To run a YAML file, save it as DIR/experiment/NAME.yaml, and give --config-dir DIR +experiment=NAME."
OVERRIDE = re.compile(r"(?P<prefix>\+{0,2})(?P<key>[\w./@-]+)=(?P<value>.*)", re.DOTALL | re.ASCII)
GRAMMAR_ERROR = re.compile(r"(mismatched input|no viable alternative|missing \S+ at) .*")
PLAIN_WORD = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Axis:
    """One override. It has several values only in a sweep."""

    key: str
    values: tuple[str, ...]
    """In Hydra's grammar."""
    prefix: str = ""
    is_group: bool = False

    def override(self, position: int = 0) -> str:
        value = self.values[position]
        return f"{self.prefix}{self.key}={value}" if value or self.prefix != "~" else f"~{self.key}"

    def label(self, position: int) -> str:
        """For tables and folders' names, so it holds no secret."""
        return self._labels[position]

    def masked(self) -> "Axis":
        secrets = Secrets().learn_arguments([f"{self.key}={value}" for value in self.values])
        return replace(self, values=tuple(_masked(value, self.key, secrets) for value in self.values))

    @cached_property
    def _labels(self) -> list[str]:
        labels = map(as_label, self.masked().values)
        return [label.replace(MASK, MASK.replace(">", f" {position + 1}>")) for position, label in enumerate(labels)]


def _masked(value: str, key: str, secrets: Secrets) -> str:
    stand_in = secrets.masked(text := as_label(value), key)
    return value if stand_in == text else secrets.mask(value) if value[0] in "[{" else quote(stand_in)


def parse_axis(typed: str, loader: ConfigLoader, is_group: Callable[[str], bool]) -> Axis:
    if typed.startswith("~"):
        key, _, value = typed[1:].partition("=")
        return Axis(key, (value,), "~", is_group(key))
    match = OVERRIDE.fullmatch(typed)
    if not match and re.fullmatch(r"[+\w.]+", key := typed.partition("=")[0]) and not key.isascii():
        raise InputError(f"The key '{key}' is not ASCII, so it can only be set in a YAML file.")
    if not match and typed.endswith((".yaml", ".yml")):
        raise InputError(TO_RUN_A_FILE)
    if not match and "\uff1d" in typed:
        raise InputError(f"'{typed}' has a full-width equals sign. Write a setting as key=value, with a plain '='.")
    if not match:
        raise InputError(f"Cannot read '{typed}'. Write a setting as key=value, with no space around the '='.")
    prefix, key, value = match.groups()
    if max(map(value.count, "[{(")) > MOST_DEPTH and _depth(value) > MOST_DEPTH:
        raise InputError(f"The value of {key} is nested more than {MOST_DEPTH} levels deep.")
    chooses = is_group(key.partition("@")[0]) and not value.startswith("{")
    if not key.startswith("hydra"):
        # Hydra's own check would suggest `+`, which hides a typo; ours names the nearest key.
        prefix = "++" if not chooses else "" if key in GROUPS else "+"
    parsed = _parse(key, value, chooses, loader)
    if not parsed.is_sweep_override():
        values = [parsed.get_value_element_as_str()]
    elif parsed.is_discrete_sweep():
        values = list(islice(parsed.sweep_string_iterator(), MOST_POINTS + 1))
    else:
        raise InputError(f"{typed} has no list of values. Use a,b,c or range(start,stop,step).")
    if not values:
        raise InputError(f"{typed} gives no value.")
    if chooses:
        values = [_option(option) for option in values]
    return Axis(key, tuple(values), prefix, chooses)


def _parse(key: str, value: str, chooses: bool, loader: ConfigLoader) -> Override:
    try:
        quoted = with_text_quoted(value, all_is_text=chooses and value != "null")
        return OverridesParser.create(config_loader=loader).parse_overrides([f"{key}={quoted}"])[0]
    except (HydraException, InputError) as error:
        if value.endswith(","):
            raise InputError(f"{key}={value} ends with a comma. Write the values with no spaces: a,b,c.") from error
        problem = GRAMMAR_ERROR.sub("a bracket, a quote or a value is missing", str(error).partition("\n")[0])
        way_out = f"If the value is text, put it in quotes: \"{key}='...'\"."
        raise InputError(f"Cannot read {key}={value}: {problem}. {way_out}") from error


def _option(value: str) -> str:
    """Hydra refuses an option that looks like a number, such as 950."""
    name = value.strip("'")
    return value if value.startswith("[") else name if PLAIN_WORD.fullmatch(name) else quote(name)


def _depth(value: str) -> int:
    depth = deepest = 0
    for character in value:
        depth += (character in "[{(") - (character in "]})")
        deepest = max(deepest, depth)
    return deepest
