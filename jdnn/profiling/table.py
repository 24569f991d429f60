"""A profile, and the table as which it prints."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_MOST_ROWS = 30
_SCOPE_DEPTH = 4


@dataclass(frozen=True)
class Timing:
    """The time that equal pieces of work took in one call of a function.

    Attributes:
        implementation: "llvm" for a kernel of jdnn, and "xla" for all else.
        operation: The kind of kernel, such as "product"; or XLA's operation, and for a fusion those in it.
        problem: The types and shapes; for a kernel as `explain` gives them.
        tiles: The kernel's own choices; empty for XLA.
        scopes: Where in the source it comes from, by the names of `jax.named_scope`.
        calls: How often it ran. Each step of a loop counts.
        seconds: For all those calls. Of operations that overlap, the one that began last gets the time.
    """

    implementation: str
    operation: str
    problem: str
    tiles: str
    scopes: tuple[str, ...]
    calls: int
    seconds: float


@dataclass(frozen=True, repr=False)
class Profile:
    """Where the time of one call went.

    Attributes:
        rows: The longest first. Iterating over the profile gives them too.
        seconds: The whole call. What the rows lack of it went to dispatch and to the gaps between operations.
    """

    rows: tuple[Timing, ...]
    seconds: float

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.rows)

    @property
    def summary(self) -> str:
        xla = sum(row.seconds for row in self if row.implementation == "xla")
        kernels = sum(row.seconds for row in self if row.implementation != "xla")
        parts = {"in jdnn's kernels": kernels, "in XLA's operations": xla, "between them": self.seconds - kernels - xla}
        listed = ", ".join(f"{max(seconds, 0) / self.seconds:.0%} {name}" for name, seconds in parts.items())
        return f"{1e3 * self.seconds:.3f} ms: {listed}"

    def shown(self, rows: int | None = _MOST_ROWS) -> list[Timing]:
        """The first `rows` rows, and for each implementation one that sums up the others."""
        if rows is not None and (not isinstance(rows, int) or rows < 0):
            raise ValueError(f"rows must be None or an integer from 0, got {rows!r}")
        shown = list(self.rows[:rows])
        others = self.rows[len(shown) :]
        for name in dict.fromkeys(row.implementation for row in others):
            own = [row for row in others if row.implementation == name]
            calls, seconds = sum(row.calls for row in own), sum(row.seconds for row in own)
            shown.append(Timing(name, f"{len(own)} more", "", "", (), calls, seconds))
        return shown

    def table(self, rows: int | None = _MOST_ROWS) -> str:
        """The text that is printed, with so many rows; None gives all."""
        lines = [self.summary, f"{'ms':>9} {'share':>6} {'calls':>6}  runs on"]
        for row in self.shown(rows):
            figures = f"{1e3 * row.seconds:9.3f} {row.seconds / self.seconds:6.1%} {row.calls:6}"
            line = f"{figures}  {row.implementation:7}  {row.operation}" + f": {row.problem}" * bool(row.problem)
            lines.append(line + f"  at {brief(row.scopes)}" * bool(row.scopes))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table()


def brief(scopes: Sequence[str]) -> str:
    """The last few names of the scopes, with a star where they differ."""
    levels = zip(*(scope.split("/")[::-1][:_SCOPE_DEPTH] for scope in scopes), strict=False)
    starred = [os.path.commonprefix(names) + "*" * (len(set(names)) > 1) for names in levels]  # noqa: RUF071
    return "/".join(reversed(starred))
