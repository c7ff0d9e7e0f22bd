"""Where Hydra puts a run, and the files that it keeps there. We write those ourselves, to mask secrets."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue

from runner.errors import InputError
from runner.masking import Secrets, leaves
from runner.results.store import write_text


def require_resolvable(config: DictConfig) -> None:
    """Hydra reads its own settings late, where a bad interpolation would end in a traceback."""
    for key, value in leaves(OmegaConf.to_container(config.hydra), "hydra"):
        if "${" in str(value) and not key.startswith(("hydra.run.", "hydra.sweep.", "hydra.overrides.")):
            # What is missing, such as the job's number, is set when the job starts.
            with suppress(InterpolationToMissingValueError, MissingMandatoryValue):
                if OmegaConf.is_config(node := OmegaConf.select(config, key)):
                    OmegaConf.to_container(node, resolve=True)


def output_folder(config: DictConfig, mode: str) -> Path:
    """`mode` is run or sweep."""
    name = config.hydra[mode].dir
    if not name:
        raise InputError(f"hydra.{mode}.dir must name a folder, not {name!r}.")
    secrets = Secrets().learn(OmegaConf.to_container(config)).learn_arguments(typed_overrides(config.hydra))
    if secrets.mask(str(name)) != str(name):
        raise InputError(f"hydra.{mode}.dir would put a secret in a folder's name: {secrets.mask(str(name))}.")
    return Path(str(name)).expanduser().absolute()


def typed_overrides(hydra: Any) -> list[str]:
    """Unresolved: reading the list's items would put the value of each `${oc.env:NAME}` in its place."""
    return [text for _, text in leaves(OmegaConf.to_container(hydra.overrides.task))]


def save_configs(task: DictConfig, run_folder: Path, subfolder: str | None, secrets: Secrets) -> None:
    """Inside a job of Hydra's, which was told by `hydra.output_subdir=null` to write none."""
    if subfolder is None:
        return
    folder, hydra = run_folder / str(subfolder), HydraConfig.instance().cfg
    nodes = {"config": task, "hydra": hydra, "overrides": HydraConfig.get().overrides.task}
    secrets.learn(OmegaConf.to_container(hydra))
    folder.mkdir(parents=True, exist_ok=True)
    for name, node in nodes.items():
        content = OmegaConf.to_container(node)
        masked = secrets.masked(content)
        write_text(folder / f"{name}.yaml", OmegaConf.to_yaml(node if masked == content else masked))
