"""Numbers as people read them. An unknown figure is a dash, never 0."""

import json
from collections.abc import Callable, Sequence

Unit = Callable[[float], str]
UNKNOWN = "-"
MOST_NAMED = 4


def digits(value: float) -> str:
    """Three significant digits, and no exponent for a large number."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def _scaled(value: float, steps: Sequence[tuple[float, str]], written: Unit = digits) -> str:
    size, suffix = next((step for step in steps if abs(value) >= step[0] * 0.9995), steps[-1])
    return f"{written(value / size)} {suffix}"


def _decimal(suffix: str) -> Unit:
    steps = [(1000.0**power, prefix + suffix) for power, prefix in enumerate(["", "k", "M", "G", "T", "P", "E"])]
    return lambda value: _scaled(value, steps[::-1])


flops = _decimal("FLOP")
byte_rate = _decimal("B/s")
decimal_size = _decimal("B")
joules = _decimal("J")


def flop_rate(value: float) -> str:
    return _scaled(value, [(1e12, "TFLOP/s"), (1e9, "GFLOP/s"), (1e6, "MFLOP/s")])


def seconds(value: float, written: Unit = digits) -> str:
    return _scaled(value, [(1, "s"), (1e-3, "ms"), (1e-6, "µs")], written) if value else "0 s"


def exact_seconds(value: float) -> str:
    """For an axis, whose ticks are round and may lie closer than three digits tell."""
    return seconds(value, "{:g}".format)


def size(value: float) -> str:
    return _scaled(value, [(2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")])


def count(value: float) -> str:
    return f"{value:,.0f}"


def percent(value: float) -> str:
    return f"{value:.1%}" if abs(value) >= 0.001 or not value else f"{value * 100:.1g}%"


def exact_percent(value: float) -> str:
    """For an axis."""
    return f"{value * 100:g}%"


def times(value: float) -> str:
    return f"{value:.2f}x"


def ratio(value: float) -> str:
    return f"{value:.3f}" if value < 100 else digits(value)


def signed(unit: Unit) -> Unit:
    return lambda value: ("+" if value > 0 else "") + unit(value)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def clipped(words: str, most: int) -> str:
    """On one line, and cut in the middle: long names differ at their ends."""
    words = " ".join(words.split())
    return words if len(words) <= most else f"{words[: most // 2 - 1]}…{words[-(most // 2) :]}"
