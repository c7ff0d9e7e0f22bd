"""The configs of a sweep's first points, composed while the command would only wait for the server's imports."""

from contextlib import suppress
from typing import Any

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig


class ComposingAhead:
    """Stands in for Hydra's config loader, which a launcher asks for each point's config."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._loader = loader
        self._ready: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, master: DictConfig, overrides: list[str]) -> None:
        # Whatever fails here fails again at the point's launch, which reports it.
        with suppress(Exception):
            self._ready[tuple(overrides)] = self._loader.load_sweep_config(master, overrides)

    def load_sweep_config(self, master: DictConfig, overrides: list[str]) -> DictConfig:
        ready = self._ready.pop(tuple(overrides), None)
        return self._loader.load_sweep_config(master, overrides) if ready is None else ready

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
