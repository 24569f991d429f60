"""What a pattern is, and what it offers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from jdnn.compiler.graph import Node, Value
from jdnn.compiler.rewriter import Rewriter


class Candidate(NamedTuple):
    """Nodes that ``function(*arguments)`` could replace.

    Attributes:
        outputs: The values that the function gives: one, or a list.
        arguments: Pytrees, as `Rewriter.trace` takes them. Each value is defined before the outputs that need it.
        is_required: Whether it reads packed weights, which the nodes would have to unpack. It is then not priced.
        recomputes: Whether it may share nodes with another candidate, so that both compute them.
        note: For `explain`: what ended its epilogue.
    """

    nodes: Sequence[Node]
    outputs: Sequence[Value]
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_required: bool = False
    recomputes: bool = False
    note: str = ""


class Miss(NamedTuple):
    """Why something that looks like the pattern stays as it is. `at` is the node to blame, if not the root."""

    reason: str
    at: Node | None = None


class Pattern(NamedTuple):
    """A rewrite.

    Attributes:
        name: What `explain` calls a miss. By default it is one of the root's primitive.
        roots: The names of the nodes at which `match` is called; None for all.
        match: Yields candidates, the best first, and then perhaps a miss. The first that is still free is priced.
        obeys_config: Whether an implementation that `jdnn.config` forces takes its candidates at any price.
        is_a_kernel: Whether a root is reason enough to compile a loop or a call that holds it. Not so for a pattern
            that only goes into bodies, or that needs packed weights.
    """

    match: Callable[[Node, Rewriter], Iterator[Candidate | Miss]]
    roots: Collection[str] | None
    name: str | None = None
    obeys_config: bool = True
    is_a_kernel: bool = True
