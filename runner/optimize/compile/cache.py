"""Where compiled code is kept."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from runner import caches
from runner.errors import InputError
from runner.pipeline.watch import KERNEL_LOADER_VARIABLE
from runner.scratch import scratch_folder
from runner.stages.compile import CompileStage
from runner.torch_private import compiler as internals
from runner.undo import UndoLog

ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
# Of the header's fields, those that locate the table of sections, which ends the file.
ELF_HEADER = struct.Struct("<40xQ10xHH")


class Cache:
    """Points Inductor and Triton at one folder until the run ends.

    The shared cache has a folder for each key. A damaged one is never repaired, since other runs may be reading it: a
    new generation takes over.
    """

    def __init__(self, settings: CompileStage, key: str, undo: UndoLog) -> None:
        self._undo = undo
        self.was_empty = True
        undo.set_environment(KERNEL_LOADER_VARIABLE, os.environ.get(KERNEL_LOADER_VARIABLE))
        if settings.cache == "cold":
            self._use(undo.enter(scratch_folder()))
            return
        root = _private_folder(settings.cache_dir)
        undo.defer("the compile cache's excess", partial(caches.trim, root, settings.cache_gib * 2**30))
        folder = caches.newest_generation(root, key)
        self.was_empty = not folder.exists()
        undo.enter(caches.in_use(folder))
        self._use(folder)

    def _use(self, folder: Path) -> None:
        self.folder = folder
        self._undo.set_environment("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        self._undo.set_environment("TRITON_CACHE_DIR", str(folder / "triton"))
        # Kernels that this process holds in memory would be reused while the cache reports a miss.
        internals.clear_caches()

    @contextmanager
    def new_generation(self) -> Iterator[None]:
        """Try the work in an empty folder. If it succeeds there the old one was damaged, and this one takes over."""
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


def entries_of(cache: object, key: str) -> list[Path]:
    # A name with a leading dot is another process's write in progress.
    return list(Path(internals.entry_folder(cache, key)).glob("[!.]*"))


def is_corrupt(entry: Path) -> bool:
    """torch names an entry by its hash, but never compares the two."""
    try:
        return bool(internals.entry_name(entry.read_bytes()) != entry.name)
    except FileNotFoundError:
        return False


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
