"""Reading the nodes of Dynamo's graphs, in which one operation has many spellings."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from runner.torch_private.operators import operator_name

CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
RESHAPES = ("view", "reshape", "contiguous", "flatten", "unflatten")
REARRANGEMENTS = (*RESHAPES, "transpose", "permute")
SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "concat": "cat", "_grouped_mm": "grouped_mm"}
AUGMENTED = (
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
    "ilshift",
    "irshift",
)


def value(node: object) -> Any:
    """The fake tensor or the symbol that a node gives. Anything else is its own value."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def hint(size: Any) -> int:
    """A symbolic size as it is in this call. Reading it adds no guard. One that depends on data counts as 0."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def sizes(node: Node) -> tuple[int, ...]:
    return tuple(map(hint, value(node).shape))


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def is_float(node: object) -> bool:
    return is_tensor(node) and bool(value(node).is_floating_point())


def is_number(argument: object) -> bool:
    return type(argument) in (int, float)


def _spelling(node: object) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, str):
        return node.target
    if qualified := operator_name(node.target):
        # transformers loops over the groups where torch lacks `grouped_mm`, or cannot compile it for the dtype.
        return "grouped_mm" if qualified == "transformers::grouped_mm_fallback" else qualified.removeprefix("aten::")
    is_known = (getattr(node.target, "__module__", None) or "torch").partition(".")[0] in (
        "torch",
        "_operator",
        "builtins",
    )
    return node.target.__name__ if is_known else "unknown"


def name_of(node: object) -> str:
    """The same for a function, a method, an operator, and their forms that work in place."""
    name = _spelling(node)
    name = name[1:] if name in AUGMENTED else name.removesuffix("_")
    return SYNONYMS.get(name, name)


def arguments(node: Node, *names: str, **defaults: Any) -> dict[str, Any]:
    """By name. The defaults follow the names in the function's own order."""
    return dict.fromkeys(names) | defaults | dict(zip([*names, *defaults], node.args, strict=False)) | dict(node.kwargs)


def source(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def written_by(node: Node) -> list[Node]:
    """The arguments that a node may change."""
    name = _spelling(node)
    if name in (*AUGMENTED, "setitem") or name.endswith("_") or _is_inplace(node):
        return [each for each in node.all_input_nodes[:1] if is_tensor(each)]
    is_opaque = "::" in name and not name.startswith("mfu_runner::")
    if is_opaque or name == "unknown" or "out" in node.kwargs or "mutation" in name:
        return [each for each in node.all_input_nodes if is_tensor(each)]
    return []


def _is_inplace(node: Node) -> bool:
    position = {"dropout": 3, "relu": 1, "silu": 1, "leaky_relu": 2, "elu": 2, "hardtanh": 3}.get(_spelling(node), 99)
    return bool(node.kwargs.get("inplace") or any(node.args[position : position + 1]))


def switches_mode(node: Node) -> bool:
    return any(word in _spelling(node) for word in ("grad_enabled", "autocast", "inference_mode", "sdpa_kernel"))


def runs_a_graph(node: Node) -> bool:
    return any(each.op == "get_attr" for each in node.all_input_nodes)


def storage(node: Node) -> object:
    return value(node).untyped_storage() if is_tensor(node) and value(node).layout == torch.strided else node


def is_cast(node: object) -> bool:
    """From one float to another, on one device."""
    if not isinstance(node, Node) or name_of(node) not in CASTS or not (is_float(node) and is_float(source(node))):
        return False
    return bool(value(node).device == value(source(node)).device and value(node).element_size() > 1)


def keeps_rows(node: object) -> bool:
    """A reshape that leaves the last dimension as it is."""
    if not isinstance(node, Node) or name_of(node) not in RESHAPES or not is_tensor(node):
        return False
    return sizes(node)[-1:] == sizes(source(node))[-1:] and value(node).dtype == value(source(node)).dtype


def dropout_of(node: object) -> float | None:
    """The probability, if this is dropout."""
    if not isinstance(node, Node) or name_of(node) != "dropout":
        return None
    given = arguments(node, "input", p=0.5, training=True)
    probability = given["p"] if given.get("train", given["training"]) else 0.0
    return float(probability) if is_number(probability) and probability < 1 else None


def changes_nothing(node: object) -> bool:
    return dropout_of(node) == 0 or (isinstance(node, Node) and is_cast(node) and _keeps_dtype(node))


def _keeps_dtype(node: Node) -> bool:
    return bool(value(node).dtype == value(source(node)).dtype)


def skip(node: Any, *kinds: Callable[[Any], bool]) -> Any:
    """The first node upstream that is of none of these kinds."""
    while any(kind(node) for kind in kinds):
        node = source(node)
    return node


def data_inputs(node: Node) -> list[Node]:
    """Without a tensor that gives only its dtype."""
    return [source(node)] if name_of(node) in CASTS else node.all_input_nodes


def between(inputs: Container[object], outputs: Iterable[Node]) -> list[Node]:
    """The nodes that compute the outputs from the inputs, in the graph's order."""
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node not in found and node not in inputs and node.op.startswith("call") and not is_size(node):
            found.add(node)
            pending += data_inputs(node)
    return sorted(found)


def is_closed(inner: Iterable[Node], outputs: Iterable[Node]) -> bool:
    """Whether other code reads none of these nodes but the outputs."""
    inside = set(inner)
    return all(user in inside for node in inside.difference(outputs) for user in node.users)


def is_size(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt | int)


def named(nodes: Iterable[Node], *names: str) -> Iterator[Node]:
    """Of a graph that changes meanwhile, those that are still in it."""
    return (node for node in [each for each in nodes if name_of(each) in names] if node.users)


def run_node(node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def next_step(node: Node | None, name: str) -> tuple[Any, Any]:
    """The only user after any casts, if it has this name, and its other argument. In a division, `node` divides."""
    while node and len(node.users) == 1:
        user = next(iter(node.users))
        if name_of(user) == name and not user.kwargs and (name != "div" or user.args[1] is node):
            return user, next((each for each in user.args if each is not node), None)
        node = user if is_cast(user) else None
    return None, None


def after_casts(node: Node) -> Node:
    while len(node.users) == 1 and is_cast(user := next(iter(node.users))):
        node = user
    return node
