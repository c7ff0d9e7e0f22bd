"""`python -m runner archive`: pack a run or sweep into one file, check such a file, or unpack it."""

from argparse import ArgumentParser
from contextlib import closing

from runner import units
from runner.errors import InputError
from runner.results.archive import Archive, pack
from runner.results.reader import has_plain_secret, open_stored, secrets_in
from runner.verbs import users_path


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="python -m runner archive", description="Pack a run or a sweep into one file.")
    parser.add_argument(
        "path", type=users_path, help="a run's or a sweep's folder; with --check or --unpack, an archive"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="read every file of an archive against its checksum")
    action.add_argument("--unpack", action="store_true", help="write an archive's files into a new folder")
    parser.add_argument("-o", "--output", type=users_path, help="what to write (default: beside PATH, under its name)")
    options = parser.parse_args(argv)
    path = options.path
    if options.check or options.unpack:
        if not path.is_file():
            raise InputError(f"{path} is not a file. --check and --unpack take an archive.")
        with closing(Archive(path)) as archive:
            if options.check:
                print(f"{path}: all {units.plural(archive.check(), 'file')} match their checksums")
            else:
                folder = options.output or path.with_suffix("")
                print(f"Unpacked {units.plural(archive.unpack(folder), 'file')} into\n{folder}")
        return 0
    if path.is_file():
        raise InputError(f"{path} is a file. Give a folder to pack, or add --check or --unpack for an archive.")
    with open_stored(path, analyse_points=False) as stored:
        # Any other folder may hold much that its owner does not mean to pass on.
        if stored.is_sweep and not stored.sweep:
            raise InputError(f"{path} only has runs somewhere inside it. Give the folder of one run or one sweep.")
        # A run that was killed had no time to mask its stages' files.
        results = [run.record for run in stored.runs if run.record.masked or has_plain_secret(run.record)]
        secrets = secrets_in(results).learn(stored.sweep and stored.sweep.axes) if results else None
    folder = path.resolve()
    target = options.output or folder.with_name(f"{folder.name}.zip")
    files = pack(folder, target, secrets)
    print(f"Packed {units.plural(files, 'file')}, {units.size(target.stat().st_size)}, into\n{target}")
    return 0
