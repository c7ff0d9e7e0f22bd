"""A run or sweep in one file: a zip with a manifest of checksums. It is read in place, and only ever as data."""

import hashlib
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from runner.errors import InputError
from runner.masking import Secrets
from runner.results.files import RESULT, SUMMARY, SWEEP, require_readable_size
from runner.results.manifests import ArchiveManifest
from runner.results.outputs import require_no_measurement
from runner.results.store import as_json, load, parse
from runner.scratch import scratch_folder

MANIFEST = "manifest.json"
MOST_BYTES = 16 * 2**30
MOST_FILES = 500_000
# A larger archive is checked a file at a time, as it is read, so that comparing long sweeps stays quick.
MOST_BYTES_CHECKED_ON_OPENING = 64 * 2**20
CACHE_FOLDERS = ("cache", "*_cache", "torchinductor*", "triton", ".triton", "__pycache__")
CHUNK_BYTES = 2**20
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)


def pack(folder: Path, target: Path, secrets: Secrets | None = None) -> int:
    """Write the archive, whole or not at all, and return how many files it holds."""
    _require_new(target)
    files = {file.relative_to(folder).as_posix(): file for file in _files_to_pack(folder)}
    # A folder that was itself unzipped by hand still holds the old manifest.
    files.pop(MANIFEST, None)
    _require_within_limits(folder, [file.stat().st_size for file in files.values()])
    for name in files:
        _require_inside(folder, name)
        if secrets and secrets.mask(name) != name:
            raise InputError(f"{folder} has a secret in the name {secrets.mask(name)}. Rename that, then pack again.")
    with scratch_folder(target.parent) as scratch:
        partial = Path(scratch, target.name)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
            checksums = {name: _add(packed, name, file, secrets) for name, file in files.items()}
            packed.writestr(MANIFEST, json.dumps(as_json(ArchiveManifest(sha256=checksums)), indent=1))
        partial.rename(target)
    return len(files)


def _files_to_pack(folder: Path) -> Iterator[Path]:
    for child in sorted(folder.iterdir()):
        if child.is_symlink():
            continue
        if child.is_file():
            yield child
        elif child.is_dir() and not _is_cache(child):
            yield from _files_to_pack(child)


def _is_cache(folder: Path) -> bool:
    named_as_one = any(folder.match(pattern) for pattern in CACHE_FOLDERS) or (folder / "CACHEDIR.TAG").exists()
    return named_as_one and not (folder / RESULT).exists()


def _add(packed: zipfile.ZipFile, name: str, file: Path, secrets: Secrets | None) -> str:
    """Hash the very bytes that are packed: a live run's log may grow between two readings."""
    digest = hashlib.sha256()
    entry = zipfile.ZipInfo.from_file(file, name, strict_timestamps=False)
    entry.compress_type = zipfile.ZIP_DEFLATED
    with file.open("rb") as source, packed.open(entry, "w") as sink:
        for chunk in _masked(source, file.name, secrets) if secrets else iter(lambda: source.read(CHUNK_BYTES), b""):
            digest.update(chunk)
            sink.write(chunk)
    return digest.hexdigest()


def _masked(source: BinaryIO, name: str, secrets: Secrets) -> Iterator[bytes]:
    if name in (RESULT, SWEEP, SUMMARY):
        # As text, a secret that is a number would lose its place in the JSON.
        yield json.dumps(secrets.masked(parse(source.read(), Path(name))), indent=1).encode()
    else:
        yield from map(secrets.mask_bytes, source)


def _require_new(target: Path) -> None:
    # Resolved too: `absent/../old.zip` does not exist until its folders are made.
    if os.path.lexists(target) or os.path.lexists(os.path.realpath(target)):
        raise InputError(f"{target} already exists, and nothing is overwritten. Name another with --output.")
    require_no_measurement(target)
    target.parent.mkdir(parents=True, exist_ok=True)


def _require_within_limits(where: Path, sizes: list[int]) -> None:
    if sum(sizes) > MOST_BYTES or len(sizes) > MOST_FILES:
        raise InputError(
            f"{where} holds {sum(sizes):,} bytes in {len(sizes):,} files. "
            f"An archive may hold {MOST_BYTES:,} bytes in {MOST_FILES:,} files."
        )


def _require_inside(where: Path, name: str) -> None:
    if "\\" in name or name[1:2] == ":" or not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise InputError(f"{where} holds the file {name!r}, which could land outside its folder.")


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._zip = zipfile.ZipFile(path)
        except DAMAGE as error:
            if path.suffix.lower() == ".zip":
                raise InputError(f"{path} is not an archive, or it is truncated ({error}). Copy it again.") from None
            raise InputError(
                f"{path} is not an archive (a zip file), or it is truncated. Give a run's folder or its {RESULT}. "
                "Unpack a tar file first."
            ) from None
        try:
            self._checksums = self._checked_manifest()
            self._names = sorted(self._checksums)
            if sum(entry.file_size for entry in self._zip.infolist()) <= MOST_BYTES_CHECKED_ON_OPENING:
                self.check()
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        self._zip.close()

    def _altered(self, how: str) -> InputError:
        return InputError(f"{self.path} was altered or damaged after it was packed: {how}. Get a fresh copy.")

    def _checked_manifest(self) -> dict[str, str]:
        entries = [entry for entry in self._zip.infolist() if entry.filename != MANIFEST]
        # zipfile never gives more bytes than an entry declares, so the declared sizes bound what can be unpacked.
        _require_within_limits(self.path, [entry.file_size for entry in entries])
        for entry in entries:
            _require_inside(self.path, entry.filename)
            if stat.S_ISLNK(entry.external_attr >> 16):
                raise self._altered(f"{entry.filename} is a link")
        if MANIFEST not in self._zip.namelist():
            raise InputError(
                f"{self.path} has no {MANIFEST}, so `python -m runner archive` did not make it. "
                "Unzip it, and give the folder."
            )
        require_readable_size(self.path / MANIFEST, self._zip.getinfo(MANIFEST).file_size)
        checksums = load(b"".join(self._unchecked_chunks(MANIFEST)), self.path / MANIFEST, ArchiveManifest).sha256
        names = {entry.filename for entry in entries}
        for name in sorted(names ^ checksums.keys()):
            raise self._altered(f"{name} " + ("was added" if name in names else "is missing"))
        if len(names) < len(entries):
            raise self._altered("it holds a file twice")
        return checksums

    def _unchecked_chunks(self, name: str) -> Iterator[bytes]:
        # Other methods decompress a whole block at once, however large it turns out.
        if self._zip.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._altered(f"{name} is compressed in a way that is not ours")
        try:
            with self._zip.open(name) as member:
                while chunk := member.read(CHUNK_BYTES):
                    yield chunk
        except DAMAGE as error:
            raise self._altered(f"{name} cannot be read ({error})") from None

    def _chunks(self, name: str) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in self._unchecked_chunks(name):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != self._checksums[name]:
            raise self._altered(f"{name} does not match its checksum")

    def check(self) -> int:
        """Read every file against its checksum, and return how many there are."""
        for name in self._names:
            for _ in self._chunks(name):
                pass
        return len(self._names)

    def has(self, name: str) -> bool:
        return name in self._checksums

    def read(self, name: str) -> bytes:
        require_readable_size(self.path / name, self._zip.getinfo(name).file_size)
        return b"".join(self._chunks(name))

    def run_folders(self) -> list[str]:
        outermost: list[str] = []
        for folder in sorted(name.removesuffix(RESULT) for name in self._names if f"/{name}".endswith(f"/{RESULT}")):
            if "/." not in f"/{folder}" and not (outermost and folder.startswith(outermost[-1])):
                outermost.append(folder)
        return outermost

    def unpack(self, target: Path) -> int:
        """Write the files into a new folder, all or none, as plain files. Return how many."""
        _require_new(target)
        with scratch_folder(target.parent) as scratch:
            partial = Path(scratch, "files")
            partial.mkdir()
            for name in self._names:
                file = partial / PurePosixPath(name)
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as sink:
                    sink.writelines(self._chunks(name))
            partial.rename(target)
        return len(self._names)
