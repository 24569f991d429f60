from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jdnn
from jdnn.display import diagram
from jdnn.explanation import Decision, Explanation


def boxes(svg):
    """The label of each box, and whether it is drawn as padding."""
    parts = list(ElementTree.fromstring(svg))[1:]
    pairs = zip(parts, parts[1:], strict=False)  # noqa: RUF007
    return [(text.text, box.get("fill") == "#ececec") for box, text in pairs if box.tag.endswith("rect")]


@pytest.mark.quick
def test_both_views_agree_with_numpy():
    drawn = boxes(diagram("BA2a4b", (3, 6))._repr_svg_())
    memory = np.arange(32).reshape(2, 2, 2, 4).transpose(2, 0, 1, 3).ravel()  # of a row-major [4, 8]
    offsets = np.argsort(memory)
    padding = [i // 8 >= 3 or i % 8 >= 6 for i in range(32)]
    assert drawn[:32] == [(str(offset), pad) for offset, pad in zip(offsets, padding, strict=True)]
    assert drawn[32:] == [(f"{i // 8},{i % 8}", padding[i]) for i in memory]


@pytest.mark.parametrize("tag", ["a", "ba", "nChw16c", "ABcd4b16a4b", "gOIdhw16i16o", "abcdefghijkl", "Ab65536a"])
def test_a_layout_shows_padding_if_it_has_blocks(tag):
    layout = jdnn.Layout.parse(tag)
    svg = layout._repr_svg_()
    assert boxes(svg)
    assert ("of them padding" in svg) == bool(layout.blocks)


def test_a_huge_shape_is_cropped_and_says_so():
    svg = diagram("AB16b16a", (10**9, 10**9))._repr_svg_()
    assert len(svg) < 200_000
    assert "the first corner" in svg


def test_tensors_are_drawn_without_their_values():
    def outline(shape, layout):
        return jax.eval_shape(lambda x: jdnn.pack(x, layout), jax.ShapeDtypeStruct(shape, np.float32))

    t = outline((3, 5), "aB4b")
    assert repr(t) in ElementTree.fromstring(t._repr_svg_())[1].text
    assert sum(pad for _, pad in boxes(t._repr_svg_())) == 2 * 9
    assert len(boxes(outline((), jdnn.Layout(()))._repr_svg_())) == 2
    assert boxes(outline((0, 5), "aB4b")._repr_svg_()) == []
    assert jax.tree.map(lambda _: "no array", t)._repr_svg_() is None


def test_an_explanation_is_a_table():
    explanation = Explanation([Decision("matmul", "a -> b", "xla", "", (), (("llvm", "M < 2"),))])
    head, row = ([cell.text for cell in row] for row in ElementTree.fromstring(explanation._repr_html_()).iter("tr"))
    assert dict(zip(head, row, strict=True)) == {
        "operation": "matmul",
        "problem": "a -> b",
        "runs on": "xla",
        "declined": "llvm: M < 2",
    }
    assert Explanation()._repr_html_() is None


def test_the_table_merges_equal_layers_and_shows_near_misses():
    explanation = Explanation([Decision("matmul", "a -> b", "llvm", "", (), ())] * 3)
    explanation.misses = (Decision("attention", "c -> d", "xla", "", (), (), source="<cell>:7"),)
    rows = [[cell.text for cell in row] for row in ElementTree.fromstring(explanation._repr_html_()).iter("tr")]
    assert rows[1:] == [["3", "matmul", "a -> b", "llvm", None], ["1", "attention", "c -> d", "xla", "<cell>:7"]]
