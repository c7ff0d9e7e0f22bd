"""Keep secrets out of whatever is stored or shown. It imports nothing of ours, so any code may use it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

MASK = "<masked>"
"""Stands for a secret. One that is a variable's value is written `${oc.env:NAME}` instead, and so can be read again."""
REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")

# A name counts by its last word: `hf_token` is a secret, and `tokens`, `tokenizer` and `pad_token_id` are not.
SECRET_NAME = re.compile(
    r"(^|_)(token|secrets?|password|passwd|pwd|passphrase|credentials?|auth|authorization|cookies?"
    r"|(api|access|secret|private|license)_?keys?|(access|auth|api|hf)token)$"
)
TOKEN_OF_A_MODEL = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|image|video|audio|per)_token$")
RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d+/=-]{16,}")
SECRET_SHAPE = re.compile(
    r"(?<![A-Za-z\d])(?:(?:hf|gh[pousr])_(?=[a-z]*[A-Z\d])[A-Za-z\d]{16,}"
    r"|(?:github_pat_|glpat-|sk-|xox[abprs]-|pypi-|AIza|wandb_v1_)(?=[\w-]{0,64}[A-Z\d])[\w-]{20,}"
    r"|A[KS]IA[A-Z\d]{16}|ms-[\da-f]{8}-[\da-f-]{27}|(?<![_-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
    r"|(?<=Bearer )[\w.+/=-]{12,}|(?<=://)[^\s/:@$'\"]*:[^\s/@$'\"]+(?=@)"
    r"|(?:(?<=[?&]token=)|(?<=_token=)|(?<=[?&]sig=)|(?<=Signature=))[\w%.+/=-]{16,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*",
    re.ASCII,
)
NO_VALUE = re.compile(r"|true|false|null|none|\?\?\?|<masked.*", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
# Such a secret is masked only after its own name. Anywhere else it is more likely just a word or a number.
COMMON_TEXT = re.compile(r".{0,5}|[\d.]+|[a-z]{0,7}")
SHORT_WORD = re.compile(r"[a-z_]{0,11}")
AS_IN_YAML = {"'": "''?", " ": r"(?: |\n +)"}
"""YAML doubles a quote, and folds a long line at a space."""
ITEM = re.compile(r"""'[^']*'|"[^"]*"|[^,\[\]{}]+""")
ENTRY = re.compile(rf"""([\w-]+)['"]?\s*:\s*\[?({ITEM.pattern})""")


class Secrets:
    """The secrets that are known so far, beginning with the environment's. Well-known shapes are always masked."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[str, str], tuple[re.Pattern[str], str]] = {}
        for variable, value in os.environ.items():
            if is_secret(variable, value) and not (COMMON_TEXT.fullmatch(value) or SHORT_WORD.fullmatch(value)):
                self.add(variable, value, variable)

    def add(self, key: str, secret: str, variable: str | None = None, *, is_certain: bool = True) -> None:
        is_common = COMMON_TEXT.fullmatch(secret) or (not is_certain and SHORT_WORD.fullmatch(secret))
        name = key.rpartition(".")[2].lstrip("-") if is_common else ""
        # Hydra, JSON and repr put backslashes before some signs.
        signs = (sign if sign.isalnum() else rf"\\{{0,3}}{AS_IN_YAML.get(sign, re.escape(sign))}" for sign in secret)
        body = "".join(signs)
        pattern = rf"""(\b{re.escape(name)}['"]?[=:, ]+['"\[]*){body}(?!\w)""" if name else f"(){body}"
        if variable or (name, secret) not in self._patterns:
            self._patterns[name, secret] = re.compile(pattern), f"${{oc.env:{variable}}}" if variable else MASK
            self._patterns = dict(sorted(self._patterns.items(), key=lambda entry: -len(entry[0][1])))

    def learn(self, settings: object, key: str = "") -> Self:
        """From the keys of a config, and from the flags of any command in it."""
        for path, value in leaves(settings, key):
            if is_secret(path, str(value)):
                self.add(path, str(value))
        for words in _commands(settings):
            self.learn_arguments(words)
        return self

    def learn_arguments(self, argv: Sequence[str]) -> Self:
        """From `key=value`, `key={name:value}`, `--key=value` and `--key value`."""
        for before, word in pairwise(["", *argv]):
            if _flag(before) and not word.startswith("-"):
                self.learn(word, before)
            key, _, value = re.sub(r"\$\{[^}]*\}", "${}", word).partition("=")
            for name, item in [*((key, item) for item in ITEM.findall(value)), *ENTRY.findall(value)]:
                if not item.endswith("$"):
                    self.learn(re.sub(r"\\(\W)", r"\1", item.strip().strip("'\"")), name)
        return self

    def learn_variables(self, unresolved: object, is_public: Callable[[str], bool]) -> Self:
        """What a config reads with `${oc.env:NAME}` is a secret, but for a number, a path or a public key's value."""
        for key, text in leaves(unresolved):
            for variable in REFERENCE.findall(str(text)):
                value = os.environ.get(variable, "")
                is_certain = is_secret(key, value) or is_secret(variable, value)
                if is_certain or not (is_public(key) or NUMBER.fullmatch(value) or _is_harmless(value)):
                    self.add(key, value, variable, is_certain=is_certain)
        return self

    def mask(self, text: str) -> str:
        for pattern, stand_in in self._patterns.values():
            text = pattern.sub(rf"\g<1>{stand_in}", text)
        return SECRET_SHAPE.sub(MASK, text)

    def mask_bytes(self, content: bytes) -> bytes:
        return self.mask(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def masked(self, data: Any, key: str = "") -> Any:
        """A copy of JSON data."""
        if isinstance(data, dict):
            return {name: self.masked(value, str(name)) for name, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.masked(value, _flag(before) or key) for before, value in pairwise(["", *data])]
        if isinstance(data, str | int) and (known := self._patterns.get((key.rpartition(".")[2], str(data)))):
            return known[1]
        return self.mask(data) if isinstance(data, str) else data

    def masked_arguments(self, argv: Sequence[str]) -> list[str]:
        self.learn_arguments(argv)
        return [self.masked(word, before.lstrip("-")) for before, word in pairwise(["", *argv])]

    def keys_masked(self, settings: object) -> list[str]:
        pairs = zip(leaves(settings), leaves(self.masked(settings)), strict=True)
        return list(
            dict.fromkeys(key for (key, value), (_, stored) in pairs if stored is not value and stored != value)
        )

    def mask_files(self, folder: Path) -> None:
        for file in folder.rglob("*"):
            if file.is_file() and not file.is_symlink():
                with suppress(OSError):
                    if (masked := self.mask_bytes(content := file.read_bytes())) != content:
                        file.write_bytes(masked)


def leaves(data: object, key: str = "") -> Iterator[tuple[str, Any]]:
    """The items of a list are under the list's own key."""
    if isinstance(data, dict):
        for name, value in data.items():
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    elif isinstance(data, list | tuple):
        for value in data:
            yield from leaves(value, key)
    else:
        yield key, data


def _flag(word: object) -> str | None:
    """The name in `--name` or `-name`."""
    return word.lstrip("-") if isinstance(word, str) and re.fullmatch(r"--?[^\W\d][\w.-]*", word) else None


def _commands(data: object, key: str = "") -> Iterator[list[str]]:
    if isinstance(data, dict):
        for name, value in data.items():
            yield from _commands(value, str(name))
    elif key == "command" and isinstance(data, list):
        yield list(map(str, data))


def holds_secret(settings: object) -> bool:
    texts = [(key, str(value)) for key, value in leaves(settings) if isinstance(value, str) or _telling_word(key)]
    return any(is_secret(key, text) or _has_secret_shape(text) for key, text in texts)


@lru_cache(maxsize=4096)
def _has_secret_shape(text: str) -> bool:
    return bool(SECRET_SHAPE.search(text))


def is_secret(key: str, value: str) -> bool:
    if not (word := _telling_word(key)) or "${" in value or _is_harmless(value):
        return False
    if word == "key":
        return bool(RANDOM_LOOKING.fullmatch(value))
    # A model's token is a number, or looks like <s> or [CLS].
    return word != "token" or not (NUMBER.fullmatch(value) or value[0] in "<[")


@lru_cache(maxsize=4096)
def _telling_word(key: str) -> str | None:
    for name in reversed(key.split(".")):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
        if not TOKEN_OF_A_MODEL.search(words) and (match := SECRET_NAME.search(words)):
            return match[2]
    return "key" if re.search(r"(^|[\W_])key$", key, re.IGNORECASE) else None


def _is_harmless(value: str) -> bool:
    # Unlike Path.exists, this takes any text.
    return bool(NO_VALUE.fullmatch(value)) or os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
