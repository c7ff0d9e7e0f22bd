import random

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from runner.config.quoting import with_text_quoted

PIECES = [*"[]{},,::'\" a1()=", "\\,", "\\ ", "${a}", "${f:a,b}", "k:", "true", "1.5", "choice(", "int(", "'a,b'", "/x"]


def parsed(value):
    try:
        override = OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except HydraException:
        return None
    return override.value_type, repr(override._value)


def test_what_hydra_reads_as_it_is_keeps_its_meaning():
    chance, read = random.Random(0), 0
    for _ in range(4000):
        value = "".join(chance.choices(PIECES, k=chance.randint(1, 7)))
        if meant := parsed(value):
            read += 1
            assert parsed(with_text_quoted(value)) == meant, value
    assert read > 300
