"""The entries of `custom_ops.modules` and `custom_ops.swaps`, read and checked without torch."""

import ast
import re
from dataclasses import dataclass, field
from importlib.util import resolve_name
from typing import Any, Self

from runner.errors import InputError, require_choice

LIBRARY_SUFFIXES = (".so", ".dylib", ".pyd", ".dll")
LONGEST_CALL = 1000


@dataclass(frozen=True)
class ModuleRequest:
    name: str
    optional: bool = False
    rename: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, entry: Any, package: str | None) -> Self:
        fields = {"name": entry} if isinstance(entry, str) else entry
        if not isinstance(fields, dict):
            raise InputError(f"Each of custom_ops.modules is a name or {{name, optional, rename}}, not {entry!r}.")
        for key in fields:
            require_choice("key in custom_ops.modules", key, ("name", "optional", "rename"))
        name, optional, rename = fields.get("name"), fields.get("optional", False), fields.get("rename") or {}
        if not (name and isinstance(name, str) and isinstance(optional, bool)):
            raise InputError(f"In custom_ops.modules, `name` must be text and `optional` true or false: {entry!r}.")
        if not (
            isinstance(rename, dict) and all(isinstance(new, str) and new.isidentifier() for new in rename.values())
        ):
            raise InputError(f"`rename` of {name} must map each op to a new Python name, not {rename!r}.")
        if name.startswith(".") and not name.endswith((".py", *LIBRARY_SUFFIXES)):
            try:
                name = resolve_name(name, package)
            except ImportError as error:
                raise InputError(f"custom_ops.package must name the package that holds {name}: {error}.") from error
        return cls(name, optional, rename)


@dataclass(frozen=True)
class Argument:
    """A constant, or an argument of the target's call, by name or position, and the attributes to take of it."""

    source: str | int | None
    attributes: tuple[str, ...] = ()
    constant: Any = None

    @classmethod
    def parse(cls, node: ast.expr) -> Self:
        match node:
            case ast.Name(name):
                return cls(name)
            case ast.Subscript(ast.Name("args"), ast.Constant(int(position))):
                return cls(position)
            case ast.Attribute(owner, attribute) if (inner := cls.parse(owner)).source is not None:
                return cls(inner.source, (*inner.attributes, attribute))
        return cls(None, constant=ast.literal_eval(node))


@dataclass(frozen=True)
class SwapRequest:
    target: str
    op: str
    arguments: tuple[tuple[str | None, Argument], ...] | None
    """Each with its keyword, if it has one. None passes on the target's own arguments."""

    @classmethod
    def parse(cls, target: str, text: str) -> Self:
        try:
            match ast.parse(text.strip(), mode="eval").body if len(text) <= LONGEST_CALL else None:
                case ast.Name(op):
                    return cls(target, op, None)
                case ast.Call(ast.Name(op), positional, named) if all(each.arg for each in named):
                    pairs = [*((None, each) for each in positional), *((each.arg, each.value) for each in named)]
                    return cls(target, op, tuple((keyword, Argument.parse(node)) for keyword, node in pairs))
        except (SyntaxError, ValueError, TypeError):
            pass
        raise InputError(
            f"The swap of {target} must be an op's name, or a call of it such as `my_op(x, self.weight, 1e-6)` "
            f"with only the target's arguments, their attributes and constants, not {text[:100]!r}."
        )

    @property
    def aten_operator(self) -> str | None:
        found = re.fullmatch(r"(?:torch\.ops\.)?aten(?:::|\.)(\w+(?:\.\w+)?)", self.target)
        return found[1] if found else None
