"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
from pathlib import Path

import pytest

import jdnn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def examples(page):
    """Each Python block, after as many newlines as make a traceback point into the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, m.start(2)) + m[2] for m in FENCE.finditer(text) if m[1] == "python"]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    blocks = examples(page)
    for optional in {"flax", "equinox", "keras", "optax"} & set(
        re.findall(r"^(?:from|import) (\w+)", "".join(blocks), re.M)
    ):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_reference_names_everything_public():
    assert [name for name in jdnn.__all__ if not re.search(rf"`{name}\b", API)] == []
    assert [name for name in jdnn.post.__all__ if not re.search(rf"`{name}\b", API)] == []


@pytest.mark.parametrize(
    "name", [name for name in jdnn.__all__ if inspect.isfunction(getattr(jdnn, name)) and name != "checkpoint_policy"]
)
def test_the_reference_has_the_true_arguments(name):
    (written,) = re.findall(rf"^\| `{name}\((.*?)\)` \|", API, re.MULTILINE)
    documented = re.findall(r"(?:^|, )\**(\w+)", written)
    actual = list(inspect.signature(getattr(jdnn, name)).parameters)
    assert documented == (actual[: len(documented)] if written.endswith("...") else actual)
