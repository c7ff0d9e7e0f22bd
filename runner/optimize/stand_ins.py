"""Another `forward` for a module of the user's, which a copy or a pickle of the module does not get."""

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import nn

from runner.torch_private.modules import REPLICATE
from runner.undo import UndoLog

OWN_NAMES = ("forward", "__getstate__", REPLICATE)
MARK = "stands_in"


def is_patched(module: nn.Module) -> bool:
    """Whether someone else has given the module another `forward` than its class's."""
    return "forward" in vars(module) and not hasattr(module.forward, MARK)


def stand_in(module: nn.Module, call: Callable[..., Any], undo: UndoLog) -> None:
    """It is a method with the signature of the one that it replaces, as Trainer and accelerate need."""
    own, before, calls = (
        module.forward,
        {name: vars(module)[name] for name in OWN_NAMES if name in vars(module)},
        [call],
    )

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return calls[0](*args, **kwargs)

    wraps(getattr(own, "__func__", type(module).forward))(forward)
    if not is_patched(module):
        setattr(forward, MARK, True)

    def without_us(state: dict[str, Any]) -> dict[str, Any]:
        """Another library may have wrapped our `forward` since, and its wrapper stays."""
        for name in [name for name, value in ours.items() if state.get(name) is value]:
            del state[name]
            state |= {name: before[name]} if name in before else {}
        return state

    def replicate() -> nn.Module:
        replica: nn.Module = getattr(type(module), REPLICATE)(module)
        without_us(vars(replica))
        return replica

    def restore() -> None:
        calls[0] = own
        without_us(vars(module))

    state = partial(type(module).__getstate__, module)
    ours = dict(
        zip(OWN_NAMES, (MethodType(forward, module), lambda: without_us(dict(state())), replicate), strict=True)
    )
    undo.defer(f"the forward of a {type(module).__name__}", restore)
    vars(module).update(ours)
