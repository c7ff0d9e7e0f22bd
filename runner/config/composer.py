"""Hydra, set up for this program. Its private modules are used here alone."""

import argparse
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner import conf
from runner.config.hydra_files import require_resolvable, typed_overrides
from runner.config.overrides import TO_RUN_A_FILE, Axis, parse_axis
from runner.config.plan import ENGINE_KEYS, build_section, make_plan
from runner.config.quoting import literal
from runner.config.source import FolderSource, yaml_files
from runner.config.stage_settings import idle_stages, require_stages_run
from runner.errors import InputError, unknown
from runner.masking import MASK, Secrets, leaves
from runner.pipeline.plan import Plan
from runner.results.presets import Preset
from runner.targets import load_target
from runner.yaml_files import read_yaml


def argument_parser() -> argparse.ArgumentParser:
    parser = get_args_parser()
    parser.prog = "python -m runner"
    return parser


@cache
def _register() -> None:
    version.setbase("1.3")
    SourcesRegistry.instance().register(FolderSource)
    OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(3), use_cache=True, replace=True)
    for path, defaults in _schemas().items():
        group, name = path.split("/")
        ConfigStore.instance().store(name, defaults, group, provider="runner")


@cache
def _schemas() -> dict[str, dict[str, Any]]:
    return {
        path: {"_target_": target, **unresolved(OmegaConf.structured(load_target(target)))}
        for path, target in conf.SCHEMAS.items()
    }


@cache
def _is_built_in(key: str) -> bool:
    """None of our own settings takes a secret. Those under a free mapping, such as workload.arguments, may."""
    stages = (leaves(defaults, path.partition("/")[0]) for path, defaults in _schemas().items())
    return key.partition(".")[0] in ENGINE_KEYS or any(key == known for stage in stages for known, _ in stage)


def checked_plan(config: DictConfig, settings: dict[str, Any], overrides: Sequence[str], presets: list[Preset]) -> Plan:
    """`settings` is `config` resolved. Only the latter shows what came from the environment."""
    found = Secrets().learn(settings).learn_arguments(overrides)
    found.learn_variables({key: value for key, value in unresolved(config).items() if key != "hydra"}, _is_built_in)
    try:
        return replace(make_plan(settings, presets), secrets=found)
    except InputError as error:
        error.args = (found.mask(str(error)),)
        raise


class Composer:
    def __init__(self, config_dir: Path | str | None = None, config_name: str | None = None) -> None:
        self.config_dir = Path(config_dir).expanduser().absolute() if config_dir else None
        self.config_name = config_name or "config"
        if self.config_dir and not self.config_dir.is_dir():
            raise InputError(f"--config-dir: there is no folder {self.config_dir}.")
        _register()
        search_path = create_config_search_path(f"folder://{conf.FOLDER}")
        if self.config_dir:
            # First, so that a user's file wins over a built-in one of the same name.
            search_path.prepend("command-line", f"folder://{self.config_dir}")
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2("runner", search_path)

    def axes(self, overrides: Sequence[str]) -> list[Axis]:
        """Where a key is given twice, the last one counts."""
        loader = self.hydra.config_loader
        axes = [parse_axis(typed, loader, self._is_group) for typed in overrides]
        return list({axis.key: axis for axis in axes}.values())

    def _is_group(self, key: str) -> bool:
        sources = self.hydra.config_loader.get_sources()
        return any(source.is_group(key) for source in sources)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        try:
            with self.clear_errors():
                return self.hydra.compose_config(self.config_name, list(overrides), mode)
        except RecursionError:
            files = ", ".join(str(path) for path in self.users_files_read())
            raise InputError(
                f"A config lists itself under `defaults`, directly or through another. It is among: {files}. "
                "To build on a built-in file, give yours another name."
            ) from None
        except (AttributeError, TypeError, AssertionError) as error:
            # Hydra and OmegaConf raise these for a value of the wrong kind, such as a mapping merged into null.
            raise InputError(f"Hydra cannot put these settings together: {' '.join(str(error).split())}") from error

    def check_hydras_settings(self, config: DictConfig) -> None:
        with self.clear_errors():
            _make_current(config)
            require_resolvable(config)

    def plan(self, config: DictConfig, typed: Sequence[Axis] = ()) -> Plan:
        """Each of the `typed` settings must belong to a stage that runs."""
        plan = checked_plan(config, self.settings_of(config), typed_overrides(config.hydra), self.presets)
        require_stages_run(typed, idle_stages(plan))
        return plan

    def users_files_read(self) -> list[Path]:
        """The files of --config-dir that composing has used so far."""
        first = self.hydra.config_loader.get_sources()[0]
        return sorted(first.files_read) if isinstance(first, FolderSource) else []

    def context(self, config: DictConfig) -> HydraContext:
        with self.clear_errors():
            return HydraContext(self.hydra.config_loader, Callbacks(config))

    def settings_of(self, config: DictConfig) -> dict[str, Any]:
        """The resolved config, without Hydra's own part."""
        with self.clear_errors():
            _make_current(config)
            return {str(key): plain(config[key]) for key in config if key != "hydra"}

    @cached_property
    def presets(self) -> list[Preset]:
        folders = [folder / "soc" for folder in (self.config_dir, conf.FOLDER) if folder]
        files = {path.stem.lower(): path for folder in reversed(folders) for path in yaml_files(folder)}
        del files["auto"]
        ranked = sorted(files.values(), key=lambda path: folders.index(path.parent))
        return [self._preset(path) for path in ranked]

    def _preset(self, path: Path) -> Preset:
        content = read_yaml(path)
        if path.is_relative_to(conf.FOLDER):
            # OmegaConf's type checks cost 25 ms a file, and a test holds the built-in ones to them.
            return msgspec.convert(content, Preset)
        if isinstance(content, dict) and "defaults" in content:
            content = plain(self.compose([f"soc='{path.stem}'"]).soc)
        try:
            return build_section(Preset, content, "soc")
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    @contextmanager
    def clear_errors(self) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            if group.startswith("workload/") and not self._is_group(group):
                model = f"{group.removeprefix('workload/')}/{name}"
                raise InputError(
                    f"For a hub id or a model's folder, write workload=hf workload.model={model}"
                ) from error
            if "/" in group and name.endswith((".yaml", ".yml")):
                raise InputError(TO_RUN_A_FILE) from error
            options = self.hydra.config_loader.get_group_options(group, ObjectType.CONFIG)
            way_out = f" For a file of your own, add --config-dir DIR, with DIR/{group}/."
            way_out = f" A file of your own must be in {self.config_dir / group}/." if self.config_dir else way_out
            raise InputError(f"{unknown(group or 'config', name, options)}{way_out}") from error
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            causes = [str(cause).partition("\n    full_key")[0] for cause in (error, error.__cause__) if cause]
            key = getattr(error, "full_key", None)
            raise InputError(": ".join(filter(None, dict.fromkeys([key and str(key), *causes])))) from error


@contextmanager
def composer_apart(config_dir: Path | str | None) -> Iterator[Composer]:
    """For use inside a program that may have a Hydra of its own, which is as it was afterwards."""
    theirs, their_config = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    their_base = version.VersionBase.instance().getbase()
    try:
        yield Composer(config_dir)
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = theirs, their_config
        if their_base is not None:
            version.VersionBase.instance().version_base = their_base


def _make_current(config: DictConfig) -> None:
    """So that `${hydra:...}` resolves."""
    HydraConfig.instance().set_config(config)
    OmegaConf.set_readonly(config.hydra, None)


def as_config(stored: Any, masked_keys: Collection[str], key: str = "") -> Any:
    """Like `literal`, for masked data. A secret is read from its variable again, or else must be given."""
    if isinstance(stored, dict):
        return {name: as_config(value, masked_keys, f"{key}.{name}" if key else name) for name, value in stored.items()}
    if isinstance(stored, list):
        return [as_config(value, masked_keys, key) for value in stored]
    if key not in masked_keys or not isinstance(stored, str):
        return literal(stored)
    return MISSING if MASK in stored else literal(stored).replace(r"\${oc.env:", "${oc.env:")


def unresolved(node: object) -> Any:
    return OmegaConf.to_container(node)


def plain(node: object) -> Any:
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
