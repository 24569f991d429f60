"""Finds the modules that read the weights of a layer below them, and so would meet packed ones.

`convert` has no inputs to run a model on. So this reads the bytecode of a module's methods, and of the helpers that
they name, for chains of attributes such as ``self.head.kernel``. Where a chain starts at a local variable, it may
mean any layer that the method names each step to.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_LIBRARIES = {"jax", "flax", "equinox", "optax", "numpy", "jdnn", *sys.stdlib_module_names} - {"__main__"}
_CONSTRUCTORS = ("__init__", "__post_init__", "__check_init__")
_SELF, _UNKNOWN = object(), object()


class Chain(NamedTuple):
    """Attributes read one after another from `root`: the module itself, a global or an unknown value."""

    root: Any
    names: tuple[str, ...] = ()


@dataclass
class Code:
    """What a method, and all that it reaches, loads."""

    chains: list[Chain] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    functions: set[FunctionType] = field(default_factory=set)

    def uses(self, *objects: Any) -> bool:
        return any(chain.root is x for chain in self.chains for x in objects)


@dataclass
class Readers:
    """The search in one framework's models.

    Attributes:
        base: The class of all modules, whose own methods are not searched.
        walkers: Functions that hand out every parameter of their first argument.
        rebuilders: Those that show that the parameters are only on their way through a transformation.
        unpackers: Those that show that the code expects packed weights.
    """

    base: type
    walkers: Collection[Callable[..., Any]] = ()
    rebuilders: Collection[Callable[..., Any]] = ()
    unpackers: Collection[Callable[..., Any]] = ()
    _methods: dict[type, dict[str, Code]] = field(default_factory=dict)

    def find(self, module: Any, path: tuple[str, ...], attributes: Sequence[str], weights: str) -> str | None:
        """The name of a method of `module` that may read the attribute `weights` of the layer at `path` below it.

        `attributes` are the steps of `path` that are neither an index nor a key.
        """
        if (cls := type(module)) not in self._methods:
            self._methods[cls] = _methods(cls, self.base)
        for name, code in self._methods[cls].items():
            if (name == "__call__" and self._walks(code, path)) or self._reads(module, code, path, attributes, weights):
                return f"{cls.__name__}.{name}"
        return None

    def _walks(self, code: Code, path: tuple[str, ...]) -> bool:
        pairs = zip(code.chains, code.chains[1:], strict=False)
        arguments = [argument for chain, argument in pairs if any(chain.root is walker for walker in self.walkers)]
        covered = any(root is not _SELF or path[: len(names)] == names for root, names in arguments)
        return covered and not code.uses(*self.rebuilders)

    def _reads(self, module: Any, code: Code, path: tuple[str, ...], attributes: Sequence[str], weights: str) -> bool:
        reads = [
            Chain(root, names[: names.index(weights)])
            for root, names in code.chains
            # Code that asks Equinox's `Frozen` for its tensor expects packed weights.
            if weights in names and "tensor" not in names[names.index(weights) :]
        ]
        if is_dynamic := code.uses(getattr):
            settings = (value for value in getattr(module, "__dict__", {}).values() if isinstance(value, str))
            reads += [Chain(_UNKNOWN)] * (weights in {*code.strings, *settings})
        if not reads or code.uses(*self.unpackers):
            return False
        in_reach = is_dynamic or set(attributes) <= {name for chain in code.chains for name in chain.names}
        return any(
            path == names if root is _SELF else in_reach and path[len(path) - len(names) :] == names
            for root, names in reads
        )


def _methods(cls: type, base: type) -> dict[str, Code]:
    """The code of each method that a user may call, but for those that serve only to build the module."""
    members: dict[str, list[Any]] = {}
    for owner in (owner for owner in cls.__mro__ if owner not in base.__mro__):
        for name, member in vars(owner).items():
            members.setdefault(name, []).append(member)
    code = {
        name: _reached(name, members)
        for name, (member, *_) in members.items()
        if _function(member) and not isinstance(member, staticmethod | classmethod)
    }
    building = {function for name in _CONSTRUCTORS if name in code for function in code[name].functions}
    return {name: code[name] for name in code if name == "__call__" or _function(members[name][0]) not in building}


def _function(member: Any) -> FunctionType | None:
    """The Python function under any decorators."""
    member = member.fget if isinstance(member, property) else member
    member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if callable(member) and not isinstance(member, type):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


def _reached(method: str, members: dict[str, list[Any]]) -> Code:
    code = Code()
    todo = [(member, True) for member in members[method]]  # with those that it overrides, for `super()`
    while todo:
        member, is_method = todo.pop()
        if (function := _function(member)) is None or function in code.functions:
            continue
        if not is_method and (function.__module__ or "").partition(".")[0] in _LIBRARIES:
            continue
        code.functions.add(function)
        has_self = is_method and not isinstance(member, staticmethod) and function.__code__.co_argcount
        scope = {**_scope(function), function.__code__.co_varnames[0]: _SELF} if has_self else _scope(function)
        for root, names in _chains(function.__code__, scope, code.strings):
            if root is _SELF and names and names[0] in members:
                todo += [(member, True) for member in members[names[0]]]
                if isinstance(members[names[0]][0], property):
                    root, names = _UNKNOWN, names[1:]
            todo.append((root, False))
            code.chains.append(Chain(root, names))
    return code


def _scope(function: FunctionType) -> dict[str, Any]:
    """The globals and the enclosed variables of `function`."""
    scope = {"getattr": getattr, **function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            scope[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            scope[name] = _UNKNOWN
    return scope


def _chains(code: CodeType, scope: dict[str, Any], strings: set[str]) -> Iterator[Chain]:
    """The chains of `code` and of the functions defined in it. Its string constants are added to `strings`."""
    chain = None
    for op in dis.get_instructions(code):
        if op.opname in ("EXTENDED_ARG", "NOP"):
            continue
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain and not op.is_jump_target:
            if isinstance(chain.root, ModuleType):
                chain = Chain(vars(chain.root).get(op.argval, _UNKNOWN))
            else:
                chain = Chain(chain.root, (*chain.names, op.argval))
            continue
        if chain:
            yield chain
        name = op.argval[-1] if "LOAD_FAST" in op.opname and isinstance(op.argval, tuple) else op.argval
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain = Chain(_UNKNOWN, (name,))
        elif op.opname == "LOAD_GLOBAL" or (op.opname == "LOAD_DEREF" and name in code.co_freevars):
            chain = Chain(scope.get(name, _UNKNOWN))
        elif op.opname == "LOAD_DEREF" or "LOAD_FAST" in op.opname:
            chain = Chain(_SELF if scope.get(name) is _SELF else _UNKNOWN)
        else:
            chain = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant, scope, strings)
        elif isinstance(constant, str):
            strings.add(constant)
