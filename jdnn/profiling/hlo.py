"""Reads the text of a compiled program, to say what each of its instructions is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from jdnn.kernels import llvm

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$", re.MULTILINE)
_ARRAY = re.compile(r"(\w+\[[\d,]*\])(?:\{([\d,]*))?")
_MACHINERY = re.compile(r"\bjit\([^()]*\)|\b(?:closed_call|eval_jaxpr|ffi_call)\b")

_CONTROL_FLOW = ("while", "conditional", "call")
_COMPILED_WHOLE = "xla_cpu_small_call"
"""Marks a small loop that is one piece of machine code, with no event for what is in it."""
_FREE = ("fusion", "parameter", "constant", "bitcast", "broadcast", "reshape", "tuple", "get-tuple-element")
"""What costs nothing in a fusion."""
_MOST_OPERANDS = 3


class Work(NamedTuple):
    """What an instruction does. Instructions that are equal in this share a row of a profile."""

    implementation: str
    operation: str
    problem: str
    tiles: str = ""


class _Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: str
    attributes: str

    def attribute(self, pattern: str) -> str:
        return match[1] if (match := re.search(pattern, self.attributes)) else ""


def instructions(text: str) -> Iterator[tuple[str, Work, str]]:
    """The name, work and source scope of each instruction but control flow, whose time is that of its contents."""
    computations = {
        name: [_Instruction(*fields) for fields in _INSTRUCTION.findall(body)]
        for name, body in _COMPUTATION.findall(text)
    }
    types = {each.name: each.type for body in computations.values() for each in body}

    def inside(instruction: _Instruction) -> Iterator[_Instruction]:
        if instruction.opcode in ("fusion", *_CONTROL_FLOW):
            for name in re.findall(r"%([^\s,}]+)", instruction.attributes):
                for each in computations.get(name, ()):
                    yield from inside(each)
                    yield each

    for body in computations.values():
        for each in body:
            if each.opcode not in _CONTROL_FLOW or _COMPILED_WHOLE in each.attributes:
                fused = list(inside(each))
                scope = next(filter(None, map(_scope, (each, *reversed(fused)))), "")
                yield each.name, _kernel(each) or _left_to_xla(each, fused, types), scope


def _kernel(instruction: _Instruction) -> Work | None:
    if not (text := instruction.attribute(r'custom_call_target="jdnn_cpu".* plan = "([^"]*)"')):
        return None
    unescaped = re.sub(r"\\(\\|[0-9A-F]{2})", lambda m: m[1] if m[1] == "\\" else chr(int(m[1], 16)), text)
    plan = llvm.plan_of_call(unescaped)
    return Work("llvm", type(plan.problem).__name__.lower(), str(plan.problem), str(plan.tiles))


def _left_to_xla(instruction: _Instruction, fused: list[_Instruction], types: dict[str, str]) -> Work:
    opcodes = dict.fromkeys(each.opcode for each in fused if each.opcode not in _FREE)
    name = instruction.attribute(r'custom_call_target="([^"]*)"') or (fused[-1] if fused else instruction).opcode
    arrays = [x for operand in re.findall(r"%([^\s,]+)", instruction.operands) for x in _arrays(types.get(operand, ""))]
    operands = list(dict.fromkeys(x for x in arrays if not x.endswith("[]")))
    shown = operands[:_MOST_OPERANDS] + ["..."] * (len(operands) > _MOST_OPERANDS)
    problem = f"{', '.join(shown)} -> {', '.join(_arrays(instruction.type))}".lstrip()
    return Work("xla", " ".join(opcodes) or name, problem)


def _arrays(type: str) -> Iterator[str]:
    """Each array in a type, with XLA's order of its axes, from minor to major, unless that is row-major."""
    for array, order in _ARRAY.findall(type):
        axes = [int(axis) for axis in order.split(",") if axis]
        yield array if axes == sorted(axes, reverse=True) else f"{array}{{{order}}}"


def _scope(instruction: _Instruction) -> str:
    """The names of `jax.named_scope`, which Flax and Haiku give their modules, and last that of JAX's primitive."""
    path = _MACHINERY.sub("", instruction.attribute(r'\bop_name="((?:[^"\\]|\\.)*)"').partition(";")[0])
    names = path.replace("\\", "").split("/")
    return "/".join(name for name in names if name and "()" not in name)  # such as "jvp()", which wraps no name
