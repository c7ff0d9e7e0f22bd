"""What Dynamo read while it traced, in a form that a later process can read again.

Dynamo puts a guard on each thing that it reads, but can save only some of them. Here each guard becomes a Python
expression and a digest of its value.
"""

import marshal
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from runner.errors import RunError
from runner.optimize.compile import keys
from runner.torch_private import MissingNameError
from runner.torch_private import caches as internals
from runner.torch_private.operators import operator_name
from runner.undo import UndoLog

# These say which key or attribute was looked for. The rest of the object was not read.
MEMBERSHIP_TESTS = {
    "HASATTR": "hasattr({0}, {attr!r})",
    "NOT_PRESENT_IN_GENERIC_DICT": "{attr!r} in vars({0})",
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"), "{key!r} in {0}"),
}


class Reads:
    """Collects the expressions, in terms of `L`, the traced function's arguments, and `G`, its globals."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = names
        self._expressions: set[str] = set()
        self._unreadable: MissingNameError | None = None

    def expressions(self) -> list[str]:
        if self._unreadable:
            raise self._unreadable
        return sorted(self._expressions)

    def filter_guards(self, guards: Sequence[Any]) -> list[bool]:
        """A `guard_filter_fn`. It keeps the guards that torch can save, and notes the others."""
        kept = [guard.guard_type in ("TENSOR_MATCH", "SHAPE_ENV") and not guard.is_global for guard in guards]
        others = (self._expression_of(guard) for guard, is_kept in zip(guards, kept, strict=True) if not is_kept)
        try:
            self._expressions.update(filter(None, others))
        except MissingNameError as error:
            self._unreadable = error
        return kept

    @contextmanager
    def watching_the_environment(self) -> Iterator[None]:
        """Dynamo puts no guard on a variable that is not set, nor on one that `os.getenv` reads."""
        encode = os.environ.encodekey

        @torch.compiler.assume_constant_result
        def note(name: str) -> None:
            self._expressions.add(f"__load_module('os').getenv({name!r})")

        def note_and_encode(name: str) -> str:
            if torch.compiler.is_dynamo_compiling():
                note(name)
            return encode(name)

        with UndoLog() as undo:
            undo.set_attribute(os.environ, "encodekey", note_and_encode)
            yield

    def _expression_of(self, guard: Any) -> str | None:
        source, arguments = internals.source_of(guard, self._names)
        if not source or ".encodekey" in source:
            return None
        if guard.guard_type in MEMBERSHIP_TESTS and arguments and all(map(_has_a_literal, arguments.values())):
            return MEMBERSHIP_TESTS[guard.guard_type].format(source, **arguments)
        # Of a dict the keys count too: a look-up that ends in a KeyError leaves no guard of its own.
        keys_count = isinstance(guard.value, dict) and not internals.is_environment(guard.value)
        return f"type({source})" if guard.guard_type == "TYPE_MATCH" and not keys_count else source


def digests_of(expressions: Iterable[str], arguments: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, str]:
    """Digests, since an environment variable may hold a secret."""
    scope = internals.guard_scope(arguments, names)
    describer, found = _Describer(), {}
    for expression in expressions:
        try:
            value = eval(expression, scope)
        except Exception as error:
            raise RunError(f"{expression}, which tracing read, cannot be read again") from error
        found[expression] = keys.digest(describer.describe(value))
    return found


def _has_a_literal(value: object) -> bool:
    return type(value) in (str, bytes, int, bool)


class _Describer:
    """What is the same about a value in every process. Its parts have guards of their own, if they were read."""

    def __init__(self) -> None:
        self._of_class = cache(self._describe_class)

    def describe(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return keys.layout_of(value)
        if isinstance(value, Mapping):
            return self._of_class(type(value)), [self._describe_member(key) for key in value]
        if isinstance(value, list | tuple):
            return self._of_class(type(value)), [self._describe_member(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._describe_member(item)) for item in value)
        return self._describe_member(value)

    def _describe_member(self, value: object) -> object:
        if isinstance(value, Enum):
            return type(value), value.name
        if isinstance(value, (*keys.PLAIN, torch.layout, torch.memory_format)):
            return value
        if isinstance(value, list | tuple):
            return [item if isinstance(item, keys.PLAIN) else type(item) for item in value]
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return self._describe_member(value.__func__)
        if isinstance(value, FunctionType):
            if internals.is_run_while_tracing(value) and keys.is_users(value.__code__.co_filename):
                raise RunError(f"it holds a result of {value.__qualname__}, which may differ next time")
            return self._describe_member(value.__code__)
        if isinstance(value, CodeType):
            # Later versions of the format depend on reference counts.
            return marshal.dumps(value, 2)
        name = operator_name(value) or (getattr(value, "__name__", None) if callable(value) else None)
        return self._of_class(type(value)), name  # type: ignore[arg-type]

    def _describe_class(self, kind: type) -> str:
        """Dynamo puts no guard on a method, though a program may have replaced it."""
        methods = [
            (name, self._describe_member(member))
            for base in kind.__mro__
            for name, member in list(vars(base).items())
            if type(function := getattr(member, "__func__", member)) is FunctionType and keys.is_foreign(function)
        ]
        return keys.digest([(base.__module__, base.__qualname__) for base in kind.__mro__], methods)
