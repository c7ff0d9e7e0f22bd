"""The events of a Chrome trace, a few megabytes at a time, from JSON or gzip of any size up to the limit."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from runner import units
from runner.errors import InputError

Event = TypeVar("Event")

MOST_BYTES = 64 << 30
"""Of one file, unpacked."""
MOST_PACKING = 200
"""Real traces pack 10 to 40 times."""
MOST_BYTES_OF_AN_EVENT = 16 << 20
GZIP = b"\x1f\x8b"
BLOCK = 4 << 20
EVENTS_BEGIN = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*(?:\[(?=\s*\{)|(\{.*?"traceEvents"\s*:\s*)\[)', re.DOTALL)
BETWEEN_EVENTS = re.compile(rb".*(\}\s*,)\s*\{", re.DOTALL)
FEWER_STEPS = "Record fewer steps, or leave with_stack off."


def require_readable_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} holds over {units.size(MOST_BYTES)}, which is the limit. {FEWER_STEPS}")


def cut_short(path: Path) -> InputError:
    return InputError(f"{path} is cut short. Copy it again, or let the profiler finish writing it.")


def last_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 256))
        return file.read()


def require_an_end(path: Path) -> None:
    """Most cuts show in the last byte, so that a large file need not be read to find them."""
    with path.open("rb") as file:
        if file.read(2) != GZIP and last_bytes(path).rstrip()[-1:] not in (b"", b"}", b"]"):
            raise cut_short(path)


@contextmanager
def blocks_of(path: Path) -> Iterator[Iterator[tuple[bytes, float]]]:
    """Unpacked, each with the share of the file that has been read."""
    require_readable_size(path, size := path.stat().st_size)
    with path.open("rb") as packed:
        file = gzip.GzipFile(fileobj=packed) if packed.peek(2).startswith(GZIP) else packed

        def blocks() -> Iterator[tuple[bytes, float]]:
            while block := file.read(BLOCK):
                require_readable_size(path, unpacked := file.tell())
                if unpacked > MOST_BYTES_OF_AN_EVENT + MOST_PACKING * packed.tell():
                    raise InputError(f"{path} unpacks to over {MOST_PACKING} times its size, which is the limit.")
                yield block, packed.tell() / max(size, 1)

        try:
            yield blocks()
        except EOFError as error:
            raise cut_short(path) from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error


class Events(Generic[Event]):
    """Iterate for lists of events. After the last, `header` holds what stands before and after them."""

    def __init__(self, path: Path, event: type[Event], progress: Callable[[float], None]) -> None:
        self.path, self._progress = path, progress
        self.header: dict[str, Any] = {}
        self._type = list[event]  # type: ignore[valid-type]

    def __iter__(self) -> Iterator[list[Event]]:
        with blocks_of(self.path) as blocks:
            first = next(blocks, (b"", 0))[0]
            if not (begin := EVENTS_BEGIN.match(first)):
                raise InputError(f"{self.path} is not a trace: it has no list of traceEvents.")
            rest = first[begin.end() :]
            for block, share in blocks:
                events, rest = self._whole_events(rest)
                yield events
                if len(rest) > MOST_BYTES_OF_AN_EVENT:
                    raise InputError(
                        f"{self.path} is damaged near {share:.0%} of its length, or has an event of over "
                        f"{units.size(MOST_BYTES_OF_AN_EVENT)}, which is the limit. Export it again."
                    )
                rest += block
                self._progress(share)
        yield self._last_events(begin[1], rest)

    def _whole_events(self, text: bytes) -> tuple[list[Event], bytes]:
        """A cut inside a string or an inner list leaves no valid JSON, so an earlier one is tried."""
        end, back = len(text), 256
        while end > 0 and (cut := BETWEEN_EVENTS.match(text, 0, end)):
            try:
                return self._decode(b"[%b]" % text[: cut.start(1) + 1], self._type), text[cut.end(1) :]
            except msgspec.DecodeError:
                end, back = cut.start(1) - back, back * 4
        return [], text

    def _last_events(self, head: bytes | None, rest: bytes) -> list[Event]:
        try:
            if head is None:
                # torch_npu ends its list with a comma where the device recorded nothing.
                whole_list = b"[" + (rest[:-2] + b"]" if rest.endswith(b",]") else rest)
                return self._decode(whole_list, self._type)  # type: ignore[no-any-return]
            whole = self._decode(head + b"[" + rest, dict[str, msgspec.Raw])
            events: list[Event] = self._decode(bytes(whole.pop("traceEvents", b"null")), self._type)
            self.header = {key: self._decode(bytes(value), Any) for key, value in whole.items()}
        except msgspec.DecodeError as error:
            if "truncated" in str(error):
                raise cut_short(self.path) from error
            cause = re.sub(r"JSON is malformed: | \(byte \d+\)", "", str(error))
            raise InputError(f"{self.path} is damaged: it is not valid JSON ({cause}). Export it again.") from error
        return events

    def _decode(self, text: bytes, kind: Any) -> Any:
        try:
            try:
                return msgspec.json.decode(text, type=kind, strict=False)
            except UnicodeDecodeError:  # The profiler writes the names of Python frames as it finds them.
                return msgspec.json.decode(text.decode(errors="replace"), type=kind, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{self.path} is not a trace of torch's profiler: {error}.") from error
        except RecursionError as error:
            raise InputError(f"{self.path} is not a trace: its JSON is nested too deeply.") from error
