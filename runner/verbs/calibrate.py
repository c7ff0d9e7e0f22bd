"""Measure this chip, and write a preset that makes its predictions more accurate."""

import re
import sys
from argparse import ArgumentParser
from dataclasses import asdict
from functools import partial
from pathlib import Path
from shlex import quote

import yaml
from rich.console import Console
from rich.progress import Progress

from runner import conf
from runner.config.composer import Composer
from runner.devices.detect import CLASS_NAMES, find_kind
from runner.devices.lock import timing_lock
from runner.errors import InputError, require_range
from runner.results.outputs import require_no_measurement, write_output
from runner.results.presets import spelling
from runner.verbs import users_path

NAME = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="python -m runner calibrate", description=__doc__)
    parser.add_argument("--device", choices=["auto", *CLASS_NAMES], default="auto", help="default: auto")
    parser.add_argument("--name", default="calibrated", help="the preset is DIR/soc/NAME.yaml; default: calibrated")
    parser.add_argument(
        "--config-dir", type=users_path, default=Path("my_conf"), metavar="DIR", help="default: my_conf"
    )
    parser.add_argument("--rounds", type=int, default=40, help="each times about 100 kernels; default: 40")
    options = parser.parse_args(argv)
    require_range("--rounds", options.rounds, 1, 1000)
    path = _new_file(options.config_dir, options.name)
    presets = [preset for preset in Composer(options.config_dir).presets if not preset.fit]

    device = find_kind(options.device)()
    from runner.predict.calibrated import calibrate

    device.activate()
    console, known = Console(stderr=True), device.match(presets)
    print(f"Measuring {device.name}. Keep other work off it for a few minutes.", file=sys.stderr)
    with (
        timing_lock(device.identity, lambda text: console.print(text) if text else None),
        Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as progress,
    ):
        advance = partial(progress.update, progress.add_task("kernels", total=options.rounds), advance=1, refresh=True)
        found = calibrate(device, known, options.name, options.rounds, advance)

    content = {key: value for key, value in asdict(found.preset).items() if value}
    write_output(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120))
    print(f"Timed {found.calls:,} kernels. Median error on held-out kernels: {found.error:.1%}.")
    print(f"Wrote {path}. To predict with it, on any machine:")
    print(f"  python -m runner --config-dir {quote(str(options.config_dir))} soc={path.stem}")
    return 0


def _new_file(folder: Path, name: str) -> Path:
    """All that can stop the writing is found before the measuring."""
    if not NAME.fullmatch(name):
        raise InputError(f"--name {name!r} must start with a letter, and have at most 64 letters, digits, _ and -.")
    path = folder / "soc" / f"{name.lower()}.yaml"
    for other in (*path.parent.glob("*.y*ml"), *(conf.FOLDER / "soc").glob("*.yaml")):
        if spelling(other.stem) == spelling(name):
            raise InputError(f"The preset {other} already has that name, and none is overwritten. Use another --name.")
    require_no_measurement(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    path.unlink()
    return path
