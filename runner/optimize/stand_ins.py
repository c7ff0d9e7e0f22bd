"""Another method for a module of the user's, which a copy or a pickle of the module does not get."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from torch import nn

from runner.torch_private.modules import REPLICATE
from runner.undo import UndoLog

MARK, CLEANER = "stands_in", "without_stand_ins"


def is_patched(module: nn.Module) -> bool:
    """Whether someone else has given the module another `forward` than its class's."""
    return "forward" in vars(module) and not hasattr(module.forward, MARK)


def stand_in(module: nn.Module, call: Callable[..., Any], undo: UndoLog, name: str = "forward") -> None:
    """It is a method with the signature of the one that it replaces, as Trainer and accelerate need."""
    own, calls, names = getattr(module, name), [call], (name, "__getstate__", REPLICATE)
    before = {each: vars(module)[each] for each in names if each in vars(module)}
    without_earlier = getattr(before.get("__getstate__"), CLEANER, lambda state: state)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # accelerate wraps this function, and a copy of its model then calls it for another module.
        if self is not module and isinstance(own, MethodType):
            return own.__func__(self, *args, **kwargs)
        return calls[0](*args, **kwargs)

    wraps(getattr(own, "__func__", getattr(type(module), name)))(method)
    if not is_patched(module):
        setattr(method, MARK, True)

    def without_us(state: dict[str, Any]) -> dict[str, Any]:
        """Another library may have wrapped our method since, and its wrapper stays."""
        for each in [each for each, value in ours.items() if state.get(each) is value]:
            del state[each]
            state |= {each: before[each]} if each in before else {}
        return state

    def without_any(state: dict[str, Any]) -> Any:
        return without_earlier(without_us(state))

    def get_state() -> Any:
        return without_any(dict(type(module).__getstate__(module)))

    def replicate() -> nn.Module:
        replica: nn.Module = getattr(type(module), REPLICATE)(module)
        without_any(vars(replica))
        return replica

    def restore() -> None:
        calls[0] = own
        without_us(vars(module))

    setattr(get_state, CLEANER, without_any)
    ours = dict(zip(names, (MethodType(method, module), get_state, replicate), strict=True))
    undo.defer(f"the {name} of a {type(module).__name__}", restore)
    vars(module).update(ours)
