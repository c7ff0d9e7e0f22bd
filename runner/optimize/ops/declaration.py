"""One declaration for an op: its kernels by device, fake kernel, backward, FLOP formula and reference."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from runner.devices.detect import CLASS_NAMES
from runner.errors import InputError, RunError, require_choice
from runner.optimize.ops.tapes import INLINED, Tapes
from runner.torch_private import dispatch, launches
from runner.torch_private.operators import arguments_of, open_library
from runner.undo import UndoLog

NAMESPACE = "mfu_runner"
ANY_DEVICE = "any"

Function = Callable[..., Any]
Example = Callable[[str, torch.dtype], Sequence[Any]]


@dataclass(eq=False)
class Declaration:
    name: str
    kernels: Mapping[str, Function]
    reference: Function | None
    fake: Function
    backward: Function | None
    flops: Function | None
    example: Example | None
    results: int | None
    schema: str
    is_composite: bool = False
    """Whether its kernel is code in other ops, which autograd and the compiler see in its place."""
    tags: tuple[torch.Tag, ...] = ()
    is_taped: bool = False
    """Whether its kernel depends on its arguments alone, so that on a GPU a tape can stand for it."""
    calls: int = 0
    """How often a kernel ran on real data, from eager or compiled code."""
    users: int = 0
    registration: UndoLog = field(default_factory=UndoLog)

    def kernel_for(self, device_type: str) -> Function | None:
        return self.kernels.get(device_type, self.kernels.get(ANY_DEVICE))

    @property
    def parts(self) -> list[Function | None]:
        return [*self.kernels.values(), self.reference, self.fake, self.backward, self.flops, self.example]

    @property
    def overload(self) -> Any:
        return getattr(getattr(torch.ops, NAMESPACE), self.name).default


def declare(
    name: str,
    *,
    kernels: Mapping[str, Function],
    reference: Function | None = None,
    fake: Function | None = None,
    backward: Function | None = None,
    flops: Function | None = None,
    example: Example | None = None,
    results: int | None = None,
    schema: str | None = None,
) -> Function:
    """Declare an op. Nothing is registered until a run loads the module. docs/custom-ops.md describes each argument."""
    if not name.isidentifier():
        raise InputError(f"An op's name must be a Python identifier, not {name!r}.")
    for device in kernels:
        require_choice(f"device of op {name}", device, [*CLASS_NAMES, ANY_DEVICE])
    fake = fake or (None if results else reference)
    if fake is None or not kernels:
        raise InputError(f"Op {name} needs a kernel, and either `fake` or a `reference` with the kernel's outputs.")
    first_kernel = next(iter(kernels.values()))
    schema = schema or _infer_schema(name, [first_kernel, reference or first_kernel])
    declared = Declaration(name, kernels, reference, fake, backward, flops, example, results, schema)
    served = frozenset([*kernels, "meta"])

    @wraps(reference or first_kernel)
    def op(*args: Any, **kwargs: Any) -> Any:
        if reference and ANY_DEVICE not in served and _device_type([*args, *kwargs.values()]) not in served:
            return reference(*args, **kwargs)
        outputs = getattr(getattr(torch.ops, NAMESPACE), name).default(*args, **kwargs)
        return outputs if results is None else outputs[0] if results == 1 else tuple(outputs[:results])

    op.__name__ = op.__qualname__ = name
    vars(op)["declaration"] = declared
    return op


def declaration_of(op: object) -> Declaration | None:
    found = vars(op).get("declaration") if inspect.isfunction(op) else None
    return found if isinstance(found, Declaration) else None


def taped(op: Function) -> Function:
    vars(op)["declaration"].is_taped = True
    return op


def _infer_schema(name: str, functions: list[Function]) -> str:
    for function in functions:
        try:
            return torch.library.infer_schema(function, mutates_args=())
        except ValueError as error:
            problem = error
    raise InputError(f"Op {name} needs type annotations on its kernel or reference, or a `schema`: {problem}")


def _device_type(arguments: Sequence[Any]) -> str:
    for argument in arguments:
        # Dynamo traces this, and an older one cannot trace a union of types.
        first = argument[0] if isinstance(argument, (list, tuple)) and argument else argument
        if isinstance(first, Tensor):
            return first.device.type
    return "cpu"


def register(declared: Declaration, undo: UndoLog) -> None:
    """Put the op into torch's dispatcher and the FLOP counter, until the last log that asked for it unwinds."""

    def release() -> None:
        declared.users -= 1
        if not declared.users:
            with declared.registration:
                declared.registration = UndoLog()

    declared.users += 1
    undo.defer(f"op {declared.name}", release)
    if declared.users == 1:
        _register(declared, declared.registration)


def _register(declared: Declaration, undo: UndoLog) -> None:
    from runner.flops.registry import register_formula

    qualified = f"{NAMESPACE}::{declared.name}"
    if hasattr(getattr(torch.ops, NAMESPACE), declared.name):
        raise InputError(f"Two ops are declared as '{declared.name}'. Give one of them another name.")

    def run_kernel(*args: Any, **kwargs: Any) -> Any:
        device_type = _device_type([*args, *kwargs.values()])
        kernel = declared.kernel_for(device_type)
        if kernel is None:
            raise RunError(f"Op {declared.name} has no kernel for {device_type} and no reference.")
        declared.calls += 1
        if tapes and device_type == "cuda" and not (kwargs or torch.is_autocast_enabled("cuda")):
            return tapes(*args)
        return kernel(*args, **kwargs)

    def play_tape(args: Sequence[Any]) -> Any:
        result = tapes and tapes.play(args)
        declared.calls += result is not None
        return result

    on_gpu = declared.kernel_for("cuda") if declared.is_taped and torch.cuda.is_available() else None
    tapes = Tapes(on_gpu) if on_gpu and launches.can_tape() else None

    library = open_library(NAMESPACE, "FRAGMENT", undo)
    library.define(declared.name + declared.schema, tags=(torch.Tag.pt2_compliant_tag, *declared.tags))
    if declared.is_composite:
        library.impl(declared.name, torch.compiler.disable(run_kernel), "CompositeImplicitAutograd")
        return
    library.impl(declared.name, torch.compiler.disable(run_kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, declared.fake, lib=library)
    if tapes:
        launches.take_shortcut(declared.overload, play_tape, undo)
        undo.set_item(INLINED, qualified, on_gpu)
    if declared.backward or declared.reference:
        gradient = _Gradient(declared)
        torch.library.register_autograd(qualified, gradient.backward, setup_context=gradient.save, lib=library)
    if declared.flops:
        register_formula(qualified, declared.flops, undo)


class _Gradient:
    """Calls a declared backward with what its parameters name, and keeps only that alive until then."""

    def __init__(self, declared: Declaration) -> None:
        self.declared = declared
        arguments = arguments_of(declared.overload)
        self.inputs = [argument.name for argument in arguments]
        self.keywords = {argument.name for argument in arguments if argument.kwarg_only}
        self.wanted = [*self.inputs, "needed"]
        if declared.backward:
            self.wanted = list(inspect.signature(declared.backward).parameters)[1:]
        known = [*self.inputs, "output", "saved", "needed"]
        for name in self.wanted:
            require_choice(f"parameter of the backward of {declared.name}", name, known)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
        outputs = [output] if isinstance(output, Tensor) else list(output)
        count = self.declared.results or len(outputs)
        results, saved = outputs[:count], outputs[count:]
        ctx.mark_non_differentiable(*saved)
        # Else torch would fill a tensor of zeros for each saved one.
        ctx.set_materialize_grads(False)
        ctx.results = [(each.shape, each.dtype, each.device) for each in results]
        known = {"output": results[0] if count == 1 else results, "saved": saved, "needed": None}
        known |= dict(zip(self.inputs, inputs, strict=False)) | (keyword_only_inputs or {})
        leaves, ctx.structure = dispatch.tree_flatten({name: known[name] for name in self.wanted})
        ctx.constants = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        ctx.save_for_backward(*[leaf if isinstance(leaf, Tensor) else None for leaf in leaves])

    def backward(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        given = incoming[0] if isinstance(incoming[0], list) else incoming
        gradients = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(given, ctx.results, strict=False)
        ]
        leaves = [ctx.constants.get(at, tensor) for at, tensor in enumerate(ctx.saved_tensors)]
        arguments = dispatch.tree_unflatten(leaves, ctx.structure)
        needs = dict(zip(self.inputs, ctx.needs_input_grad, strict=False))
        if "needed" in arguments:
            arguments["needed"] = {name for name, need in needs.items() if any(dispatch.tree_leaves(need))}
        backward = self.declared.backward or self._through_reference
        found = backward(gradients[0] if len(gradients) == 1 else gradients, **arguments)
        by_name = found if isinstance(found, dict) else dict(zip(self.inputs, _as_tuple(found), strict=False))
        return tuple(by_name.get(name) if need else None for name, need in needs.items())

    def _through_reference(self, gradient: Any, needed: set[str], **inputs: Any) -> dict[str, Any]:
        names = [name for name in self.inputs if name in needed]

        def reference(*varied: Any) -> list[Tensor]:
            assert self.declared.reference
            values = inputs | dict(zip(names, varied, strict=True))
            positional = [values[name] for name in self.inputs if name not in self.keywords]
            outputs = self.declared.reference(*positional, **{name: values[name] for name in self.keywords})
            return [each for each in _as_tuple(outputs) if each.is_floating_point()]

        pull_back = torch.func.vjp(reference, *[inputs[name] for name in names])[1]
        floating = [each for each in _as_tuple(gradient) if each.is_floating_point()]
        return dict(zip(names, pull_back(floating), strict=True))


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)
