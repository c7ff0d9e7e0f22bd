"""For a terminal whose encoding, such as GBK or ASCII, lacks some of the signs that we print."""

import codecs

PLAIN_SIGNS = str.maketrans({"µ": "u", "≥": ">=", "≤": "<=", "≈": "~", "…": "...", "·": "-"})
PLAIN = "mfu-runner-plain"
"""An `errors` argument. Any other missing character is written as an escape."""


def _in_plain_signs(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    missing = error.object[error.start : error.end].translate(PLAIN_SIGNS)
    return missing.encode("ascii", "backslashreplace").decode(), error.end


def encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, PLAIN).decode(encoding)


codecs.register_error(PLAIN, _in_plain_signs)
