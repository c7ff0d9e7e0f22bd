"""Where compiled code is kept."""

import os
import struct
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from runner import caches
from runner.errors import InputError
from runner.optimize.compile import keys
from runner.scratch import scratch_folder
from runner.torch_private import compiler as internals
from runner.torch_private import optional
from runner.undo import UndoLog

KEYING = "the compile cache"
ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
# Of the header's fields, those that locate the table of sections, which ends the file.
ELF_HEADER = struct.Struct("<40xQ10xHH")


class Cache:
    """torch's own caches, with a key that holds all that shapes the code. They stay where they are until told.

    The shared cache has a folder for each model. A damaged one is never repaired, since other runs may be reading it: a
    new generation takes over.
    """

    def __init__(self, undo: UndoLog, keyed_on: Callable[[], object], keyed_operators: Container[str] = ()) -> None:
        """`keyed_on` gives what only the caller knows, such as the chip. `keyed_operators` read nothing else."""
        self._undo, self.keyed_on, self.keyed_operators = undo, keyed_on, keyed_operators
        self.folder: Path | None = None
        self.is_shared, self.was_empty, self._is_off = False, True, False

    def use_shared_folder(self, base: str | None, model: object, most_bytes: float) -> None:
        root = _private_folder(base)
        self._undo.defer("the compile cache's excess", partial(caches.trim, root, most_bytes))
        folder = caches.newest_generation(root, keys.folder_key(model))
        self.is_shared, self.was_empty = True, not folder.exists()
        self._undo.enter(caches.in_use(folder))
        self._use(folder)

    def use_empty_folder(self) -> None:
        self.is_shared, self.was_empty = False, True
        self._use(self._undo.enter(scratch_folder()))

    def turn_off(self) -> None:
        """No switch that does so is in every torch."""
        if not self._is_off:
            self._is_off = True
            self.use_empty_folder()

    def whole_key(self, parts: Callable[[], object]) -> str:
        """Where this torch hides a part, a key that nothing matches."""
        with optional(KEYING):
            return keys.digest(parts())
        self.turn_off()
        return uuid.uuid4().hex

    def _use(self, folder: Path) -> None:
        self.folder = folder
        self._undo.set_environment("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        self._undo.set_environment("TRITON_CACHE_DIR", str(folder / "triton"))
        # Kernels that this process holds in memory would be reused while the cache reports a miss.
        internals.clear_caches()

    @contextmanager
    def new_generation(self) -> Iterator[None]:
        """Try the work in an empty folder. If it succeeds there the old one was damaged, and this one takes over."""
        assert self.folder
        old, new, trial = self.folder, caches.next_generation(self.folder), self._undo.scope()
        trial.enter(caches.in_use(new))
        self._use(new)
        try:
            yield
        except BaseException:
            trial.unwind()
            caches.evict(new)
            self._use(old)
            raise


def require_whole_library(library: Path) -> None:
    """Loading one that was cut short, as by a run killed while linking, would end the process with SIGBUS."""
    with library.open("rb") as file:
        header = file.read(ELF_HEADER.size)
    if len(header) == ELF_HEADER.size and header.startswith(ELF_64_LITTLE_ENDIAN):
        table, entry_size, entries = ELF_HEADER.unpack(header)
        if library.stat().st_size < table + entry_size * entries:
            raise OSError(f"{library} is cut short")


def _private_folder(asked: str | None) -> Path:
    """Entries are code that will be run, so nobody else may be able to write them."""
    base = Path(asked) if asked else caches.users_cache_folder()
    folder = base.expanduser().absolute() / "compile"
    way_out = "Set compile.cache_dir to a folder of your own, or use compile.cache=cold."
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise InputError(f"The compile cache {folder} belongs to another user. {way_out}")
        folder.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot use {folder} as the compile cache: {error.strerror}. {way_out}") from None
    return folder
