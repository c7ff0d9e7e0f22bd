"""sweep.json: what `resume` needs to run the rest, and to know that nothing has changed."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from omegaconf import DictConfig

import runner
import runner.conf
from runner.config.composer import Composer, unresolved
from runner.config.overrides import Axis
from runner.errors import InputError
from runner.masking import REFERENCE, Secrets, leaves
from runner.results import provenance
from runner.results.files import SWEEP
from runner.results.manifests import Code, Command, SweepManifest
from runner.results.store import write_json
from runner.sweep.grid import Grid


def write_manifest(folder: Path, composer: Composer, axes: Sequence[Axis], grid: Grid, first: DictConfig) -> None:
    stored = [axis.masked() for axis in axes]
    configs = {str(file): provenance.digest(file) for file in composer.users_files_read()}
    config_dir = str(composer.config_dir) if composer.config_dir else None
    manifest = SweepManifest(
        axes=grid.labels,
        overrides=[axis.override() for axis in stored if len(axis.values) == 1],
        command=Command(str(Path.cwd()), config_dir, composer.config_name, [asdict(axis) for axis in stored]),
        code=Code(provenance.versions(), _our_digest(), configs, _variables_read(first, composer.plan(first).secrets)),
    )
    write_json(folder / SWEEP, manifest)


def is_of_another_version(code: Code) -> bool:
    return code.versions.get(provenance.OURS) != runner.__version__


def take_over(folder: Path, manifest: SweepManifest, code: Code) -> None:
    """From now on, this version's own files must stay as they are."""
    ours = replace(code, versions=provenance.versions(), runner=_our_digest())
    write_json(folder / SWEEP, replace(manifest, code=ours))


def _variables_read(first: DictConfig, secrets: Secrets) -> dict[str, str | None]:
    """Those that settings read with `${oc.env:NAME}`. A secret may be renewed between two parts of a sweep."""
    settings = {key: value for key, value in unresolved(first).items() if key != "hydra"}
    read = [(key, name) for key, text in leaves(settings) for name in REFERENCE.findall(str(text))]
    return {name: value for key, name in read if secrets.masked(value := os.environ.get(name), key) == value}


def require_same_code(code: Code, sources: dict[str, str | None]) -> None:
    """`sources` are the user's files that the finished points loaded.

    Another version of mfu-runner may go on, since each result names its own. An edit within a version would not show.
    """
    versions, now = code.versions, provenance.versions()
    changed = [name for name in versions | now if versions.get(name) != now.get(name) and name != provenance.OURS]
    changes = [f"{name} was {versions.get(name, 'absent')} and is {now.get(name, 'absent')}" for name in changed]
    if not is_of_another_version(code) and code.runner != _our_digest():
        changes.append("mfu-runner's own code has changed")
    changes += [
        f"the variable {name} was {value} and is {os.environ.get(name, 'unset')}"
        for name, value in code.variables.items()
        if os.environ.get(name) != value
    ]
    files = code.configs | sources
    changes += [f"{file} has changed" for file, digest in files.items() if provenance.digest(Path(file)) != digest]
    if changes:
        raise refusal("; ".join(changes))


def refusal(cause: str) -> InputError:
    return InputError(f"Cannot resume: {cause}. The points would not be comparable, so start a new sweep.")


def _our_digest() -> str:
    folders = [Path(runner.__path__[0]), runner.conf.FOLDER, runner.conf.FOLDER.with_name("stages")]
    files = {file.resolve() for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".yaml")}
    return provenance.digest_of_all(files)
