"""Writes a resolved config as an experiment."""

from collections.abc import Collection, Iterable
from typing import Any

from omegaconf import OmegaConf

from runner import conf
from runner.config.composer import as_config


def experiment_text(config: dict[str, Any], masked_keys: Collection[str], comments: Iterable[str]) -> str:
    """It holds every setting, so it needs none of the YAML that the config was composed from."""
    defaults = [*({f"override /{group}": None} for group in conf.GROUPS), "_self_"]
    settings = OmegaConf.create({"defaults": defaults, **as_config(config, masked_keys)})
    head = [f"# {' '.join(line.split())}" for line in ("@package _global_", *comments)]
    return "\n".join([*head, OmegaConf.to_yaml(settings)])
