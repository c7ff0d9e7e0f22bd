"""The dispatcher, its modes, and pytrees."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any

from runner.torch_private import find, may_change, on_first_use, optional
from runner.undo import UndoLog

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

PATHS = {
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "modes_off": "torch.utils._python_dispatch:_disable_current_modes",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "push_mode": "torch._C:_push_on_torch_dispatch_stack",
    "pop_mode": "torch._C:_pop_torch_dispatch_stack",
    "functorch_off": "torch._C:_DisableFuncTorch",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for_key": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "COMPOSITE": "torch._C:DispatchKey.CompositeImplicitAutograd",
    "storage_id": "torch._C:_storage_id",
    "cpu_flash_attention": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default",
    "OpOverload": "torch._ops:OpOverload",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "FakeTensor": "torch._subclasses:FakeTensor",
    **{
        name: f"torch.utils._pytree:{name}"
        for name in ("tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten")
    },
}
__getattr__ = on_first_use(globals(), PATHS)


def schema_of(op: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(op, "_schema", None)


def name_of(op: Any) -> str:
    """`namespace::name`, for an operator in any of its forms. Anything else is taken as text."""
    op = getattr(op, "_opoverload", op)
    return str(getattr(getattr(op, "overloadpacket", op), "_qualified_op_name", op))


def call_composite(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(find(PATHS["COMPOSITE"]), *args, **kwargs)


def composites_kernel(op: Any, autograd_key: str) -> Callable[..., Any]:
    """What that key runs now, to be called with a key set even once the key has another kernel."""
    import torch

    if hasattr(torch.library, "get_kernel"):
        return torch.library.get_kernel(op, autograd_key).call_boxed
    # A vendor registers its form of a composite, which makes its own gradient, for the device as well.
    device_key = find(f"torch._C:DispatchKey.{autograd_key.removeprefix('Autograd')}")
    key = device_key if find(PATHS["has_kernel_for_key"])(op.name(), device_key) else find(PATHS["COMPOSITE"])
    return lambda _, *args, **kwargs: op._op_dk(key, *args, **kwargs)


def show_higher_order_operators_to(mode: type, undo: UndoLog) -> None:
    """Where a mode cannot ask for all of them, each one must be told of the mode."""
    if hasattr(find(PATHS["TorchDispatchMode"]), "supports_higher_order_operators"):
        return

    def dispatch(op: Any, active: Any, *args: Any, **kwargs: Any) -> Any:
        return active.__torch_dispatch__(op, (), args, kwargs)

    with optional("counting flex attention and control flow"), may_change():
        for op in find("torch._ops:_higher_order_ops").values():
            undo.set_item(op.python_key_table, mode, partial(dispatch, op))


@contextmanager
def mode_on_this_thread(mode: object) -> Iterator[None]:
    """`with mode` would also set flags that all threads share."""
    push, pop = (globals().get(name) or __getattr__(name) for name in ("push_mode", "pop_mode"))
    push(mode)
    try:
        yield
    finally:
        pop(None)


def unwrapped_call(op: Any) -> Any:
    """The operator's own function, without the Python method around it."""
    return getattr(op, "_op", op)


def stored_values(sparse: Any) -> int:
    return int((sparse._values() if sparse.is_sparse else sparse.values()).numel())


def script_class_name(packed: Any) -> str:
    return str(packed._type().name())


def is_dtensor_probing_shapes(code: CodeType) -> bool:
    return code.co_filename.endswith("_sharding_prop.py")


def run_eagerly_where(holds: Callable[[], bool], undo: UndoLog) -> None:
    """Compiled functions run uncompiled on the threads where `holds`. torch's own switch is for all threads."""
    import torch

    with optional("counting beside other threads' compiled code"):
        others = find("torch._dynamo.eval_frame:_stance")

        class ByThread:
            def __getattr__(self, name: str) -> Any:
                return getattr(type(others)("force_eager") if holds() else others, name)

        undo.set_attribute(find("torch._dynamo:eval_frame"), "_stance", ByThread())
        return
    undo.enter(torch.compiler.set_stance("force_eager"))


def allow_flex_attention_on_meta(undo: UndoLog) -> None:
    with optional("counting flex attention on meta"):
        validate = find("torch.nn.attention.flex_attention:_validate_device")
        flex = find("torch.nn.attention.flex_attention:")
        undo.set_attribute(flex, "_validate_device", lambda *qkv: None if qkv[0].is_meta else validate(*qkv))
