"""The settings that one source can ask for."""

from dataclasses import dataclass, field
from typing import Any

from runner.devices.detect import CLASS_NAMES
from runner.errors import require_choice
from runner.optimize.inductor.ascend_settings import AscendSettings


@dataclass
class Layer:
    options: dict[str, Any] = field(default_factory=dict)
    """Of `torch._inductor.config`, nested or dotted."""
    dynamo: dict[str, Any] = field(default_factory=dict)
    """Of `torch._dynamo.config`."""
    functorch: dict[str, Any] = field(default_factory=dict)
    """Of `torch._functorch.config`, which holds AOTAutograd's."""
    ascend: AscendSettings | None = None


@dataclass
class Profile(Layer):
    """A file of `conf/inductor/`. What the installed packages lack is recorded, where a user's own value is refused."""

    device: str | None = None
    """The one kind of device that it is for. None is any."""
    soc_rules: bool = False
    """Whether to derive settings from the chip."""

    def __post_init__(self) -> None:
        if self.device is not None:
            require_choice("inductor.profile.device", self.device, CLASS_NAMES)
