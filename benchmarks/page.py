"""Stores figures in `results/`, one JSON file for each CPU, and writes the tables of docs/performance.md from them.

A file is ``{"cpu": name, "tables": {table: {row: {series: figure}}}}``. A series is what a row is measured against, or
in. `record` changes figures; ``python -m benchmarks.page`` only writes the page again.

The page's prose is written by hand. Each table stands between two comments, of which the first describes it::

    <!-- ratios models: Model, Against -->
    <!-- end -->

That is its kind, its name and its headings. With two headings each series has a line, and each CPU a column. With one,
each pair of a CPU and a series has a column. ``ratios`` are bold below 1, ``costs`` above 1, and ``figures`` never.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_TABLE = re.compile(r"(<!-- (ratios|costs|figures) (\w+): (.+?) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def record(cpu, tables):
    """Stores ``{table: {row: {series: figure}}}`` for the `cpu`, such as `machine.cpu_name()`, and writes the page.

    Figures that are not named stay as they are. Numbers are kept to three digits.
    """
    path = RESULTS / f"{re.sub(r'[^a-z0-9]+', '-', cpu.lower())}.json"
    stored = _read(path)["tables"] if path.exists() else {}
    for table, rows in tables.items():
        for row, figures in rows.items():
            rounded = {series: x if isinstance(x, str) else float(f"{x:.3g}") for series, x in figures.items()}
            stored.setdefault(table, {}).setdefault(row, {}).update(rounded)
    path.write_text(_as_json(cpu, stored), encoding="utf-8")
    write()


def write():
    PAGE.write_text(text(), encoding="utf-8")


def stored():
    """The tables of each CPU."""
    return {file["cpu"]: file["tables"] for file in map(_read, sorted(RESULTS.glob("*.json")))}


def text():
    """The page, with its tables as the stored figures give them."""
    page, cpus = PAGE.read_text(encoding="utf-8"), stored()
    shown = {match[3] for match in _TABLE.finditer(page)}
    if hidden := sorted({table for tables in cpus.values() for table in tables} - shown):
        raise ValueError(
            f"{PAGE.name} must have a place for each stored table, got none for {hidden[0]!r}: "
            f"add the lines '<!-- ratios {hidden[0]}: HEADING -->' and '<!-- end -->'"
        )

    def filled(match):
        comment, kind, name, headings = match.groups()
        measured = {cpu: tables[name] for cpu, tables in cpus.items() if name in tables}
        return f"{comment}\n{_table(kind, headings.split(', '), measured)}\n"

    return _TABLE.sub(filled, page)


def _read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _as_json(cpu, tables):
    """A line for each row, so that a diff shows which were measured again."""

    def table(name, rows):
        lines = (f"   {json.dumps(row)}: {json.dumps(figures, allow_nan=False)}" for row, figures in rows.items())
        return f"  {json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n  }"

    body = ",\n".join(table(*item) for item in tables.items())
    return f'{{\n "cpu": {json.dumps(cpu)},\n "tables": {{\n{body}\n }}\n}}\n'


def _merged(orders):
    """All items of some lists. One that the longer lists lack goes before the next of its own, or last."""
    merged = []
    for order in sorted(map(list, orders), key=len, reverse=True):
        for i, item in enumerate(order):
            if item not in merged:
                merged.insert(next((merged.index(x) for x in order[i:] if x in merged), len(merged)), item)
    return merged


def _table(kind, headings, cpus):
    def cell(cpu, row, series):
        return _cell(kind, cpus[cpu].get(row, {}).get(series))

    rows = _merged(cpus.values())
    if len(headings) == 1:
        columns = [(cpu, series) for cpu, table in cpus.items() for series in _merged(table.values())]
        header = [", ".join(filter(None, column)) for column in columns]
        lines = [[row, *(cell(cpu, row, series) for cpu, series in columns)] for row in rows]
    else:
        header = list(cpus)
        lines = [
            ["" if i else row, series, *(cell(cpu, row, series) for cpu in cpus)]
            for row in rows
            for i, series in enumerate(_merged(table.get(row, ()) for table in cpus.values()))
        ]
    rule = ["---"] * len(headings) + ["--:"] * len(header)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [[*headings, *header], rule, *lines])


def _cell(kind, figure):
    if figure is None or isinstance(figure, str):
        return figure or ""
    if kind == "figures":
        return f"{figure:g}"
    shown = f"{figure:.2f}" if figure < 10 else f"{figure:g}"
    is_loss = float(shown) < 1 if kind == "ratios" else float(shown) > 1
    return f"**{shown}**" if is_loss else shown


if __name__ == "__main__":
    write()
