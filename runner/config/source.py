"""A Hydra config source that reads files as people save and type them."""

import copy
import re
from pathlib import Path
from typing import Any, Self

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.conf import GROUPS
from runner.dtypes import short_name
from runner.errors import InputError
from runner.results.presets import spelling
from runner.yaml_files import read_text, read_yaml

SUFFIXES = (".yaml", ".yml")
PACKAGE_LINE = re.compile(r"^#\s*@package\s+(\S+)", re.MULTILINE)
SPELLINGS = {"soc": spelling, "dtype": short_name}


def yaml_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES and path.is_file())


class FilesRead(dict[Path, tuple[Any, str]]):
    """Each file's content and text. It is read once, so an edit during a sweep reaches none of its points."""

    def __deepcopy__(self, memo: object) -> Self:
        """Hydra composes from deep copies of its sources."""
        return self


class FolderSource(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.files_read = FilesRead()

    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        # A folder of the user's that is named like a setting, such as `pipeline`, is no group.
        folder = Path(self.path, config_path)
        return folder.is_dir() and (config_path in ("", "hydra") or bool(yaml_files(folder)))

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = Path(self.path, config_path)
        groups = [path.name for path in folder.iterdir() if self.is_group(str(Path(config_path, path.name)))]
        configs = [path.stem for path in yaml_files(folder)]
        by_filter = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups + configs}
        return sorted(set(by_filter[results_filter]))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        if path is None:
            raise ConfigLoadError(f"Config not found: {config_path}")
        if path not in self.files_read:
            self.files_read[path] = read_yaml(path), read_text(path)
        content, text = copy.deepcopy(self.files_read[path])
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold `key: value` lines, with a space after each colon.")
        declared = PACKAGE_LINE.search(text)
        package = declared[1] if declared else "_global_" if config_path.startswith("experiment/") else None
        if package == "_global_" or (config_path != "config" and "/" not in config_path):
            _choose_groups(content, path)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": package})

    def _find(self, config_path: str) -> Path | None:
        wanted = Path(self.path, config_path)
        name = wanted.stem if wanted.suffix.lower() in SUFFIXES else wanted.name
        if (exact := wanted.with_name(f"{name}.yaml")).is_file():
            return exact
        spell = SPELLINGS.get(config_path.partition("/")[0], str.lower)
        return next((path for path in yaml_files(wanted.parent) if spell(path.stem) == spell(name)), None)


def _choose_groups(content: dict[str, Any], path: Path) -> None:
    """Read `soc: 950` and `defaults: [/soc: 950]` as the choice that they mean."""
    kept, choices = [], {}
    if not isinstance(content.get("defaults") or [], list):
        raise InputError(f"{path}: `defaults` is a list, such as `defaults: [{content['defaults']}]`.")
    for entry in content.pop("defaults", None) or []:
        key, value = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
        group = str(key).removeprefix("override").strip().lstrip("/")
        if group in GROUPS and value is not None:
            choices[group] = value
        else:
            kept.append(entry)
    for group in GROUPS:
        if group in content and not isinstance(content[group], dict):
            value = content.pop(group)
            if isinstance(value, list) or re.search(r"[:=]", str(value)):
                raise InputError(f"{path}: write each setting of '{group}' as `key: value`, not as `{value}`.")
            if value is not None:
                choices[group] = value
    overrides = [{f"override /{group}": str(value)} for group, value in choices.items()]
    if kept or overrides:
        content["defaults"] = kept + overrides + ([] if "_self_" in kept else ["_self_"])
