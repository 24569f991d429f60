"""The tag grammar, and seeded properties of random layouts."""

import math
import random

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jdnn
from jdnn import Layout
from tests.support import problems, reference

pytestmark = pytest.mark.quick


def random_layout(seed):
    r = random.Random(seed)
    shape = tuple(r.choice([1, 2, 3, 5, 8, 17]) for _ in range(r.randint(1, 4)))
    return Layout.parse(problems.tag(r, len(shape), shape)), shape, r


@pytest.mark.parametrize(
    "alias, tag",
    [
        ("x", "a"), ("cn", "ba"), ("nwc", "acb"), ("nChw16c", "aBcd16b"), ("ndhwc", "acdeb"), ("io", "ba"),
        ("hwio", "cdba"), ("OIhw4i16o4i", "ABcd4b16a4b"), ("hwigo", "decab"), ("gOIdhw8i8o", "aBCdef8c8b"),
        ("nt", "ba"), ("ntc", "bac"), ("ldnc", "abcd"), ("ldgoi", "abdec"), ("ldOi32o", "abDc32d"), ("ldgo", "abcd"),
        ("OhwI24o", "Acdb24a"), ("gOhwI32o", "aBdec32b"), ("aBCd4c4b", "aBCd4c4b"),
    ],
)  # fmt: skip
def test_an_alias_equals_its_canonical_tag(alias, tag):
    assert Layout.parse(alias).tag == tag
    assert {Layout.parse(alias)} == {Layout.parse(tag)}


def test_a_worked_example():
    layout, shape = Layout.parse("ABcd4b16a4b"), (17, 33, 2, 3)
    assert layout.rank == 4
    assert layout.padded_shape(shape) == (32, 48, 2, 3)
    assert layout.physical_shape(shape) == (2, 3, 2, 3, 4, 16, 4)
    assert layout.strides(shape) == (4608, 1536, 768, 256)
    assert layout.offset(shape, (16, 22, 1, 2)) == 4608 + 1536 + 768 + 512 + 64 + 2


def test_a_layout_is_frozen():
    with pytest.raises(AttributeError):
        Layout.parse("ab").outer = (1, 0)


def test_offsets_strides_and_transposes_agree():
    for layout, shape, r in map(random_layout, range(400)):
        where, physical = reference.offsets(shape, layout)
        assert Layout.parse(layout.tag) == layout == layout.core.with_rank(layout.rank)
        assert layout.physical_shape(shape) == physical
        assert math.prod(layout.padded_shape(shape)) == math.prod(physical) > where.max()
        assert len(np.unique(where)) == where.size
        index = tuple(map(r.randrange, shape))
        assert layout.offset(shape, index) == where[index]
        corner = tuple(i - i % layout.block(axis) for axis, i in enumerate(index))
        assert where[corner] == sum(i // layout.block(a) * layout.strides(shape)[a] for a, i in enumerate(corner))
        axes = r.sample(range(len(shape)), len(shape))
        assert_array_equal(
            reference.offsets([shape[a] for a in axes], layout.transposed(axes))[0], where.transpose(axes)
        )


@pytest.mark.parametrize("seed", range(20))
def test_pack_puts_each_element_at_its_offset_and_unpack_undoes_it(seed):
    layout, shape, r = random_layout(seed)
    x = np.random.default_rng(seed).integers(1, 7, shape).astype(reference.TYPES[r.choice(["f32", "bf16", "s8", "u4"])])
    t, back = jax.jit(lambda x: (t := jdnn.pack(x, layout), jdnn.unpack(t)))(x)
    assert (t.shape, t.dtype, t.layout) == (shape, x.dtype, layout)
    assert_array_equal(t.data, reference.store(x, layout))
    assert_array_equal(back, x, strict=True)


@pytest.mark.parametrize(
    "tag, need",
    [
        ("", "be axis letters"), ("ab ", "be axis letters"), ("aB0b", "positive size"), ("aB16", "be axis letters"),
        ("aB016b", "positive size"), ("aab", "name each axis once"), ("ac", "permute the letters"),
        ("any", "permute the letters"), ("aB", "a capital"), ("ab16b", "a capital"), ("aB8c", "a capital"),
        ("abcdefghijklm", "at most 12 axes"), ("A" + "1a" * 48, "at most 96 characters"), ("A65537a", "at most 65536"),
        ("AB512a256b", "at most 65536"), ("gIOhw2i8o16i2o", "aCBde2c8b16c2b .* aBCde2c8b16c2b"),
        ("gIOdhw2i8o16i2o", "aCBdef2c8b16c2b .* aBCdef2c8b16c2b"),
    ],
)  # fmt: skip
def test_a_wrong_tag_says_what_was_needed(tag, need):
    with pytest.raises(ValueError, match=f"^tag must .*{need}.*got '{tag[:32]}"):
        Layout.parse(tag)


def test_the_limits_themselves_are_allowed():
    assert Layout.parse("lkjihgfedcba").rank == 12
    assert Layout.parse("AB256a256b").padded_shape((1, 1)) == (256, 256)
    assert Layout.parse("Ab" + "1a" * 47).tag == "Ab" + "1a" * 47


@pytest.mark.parametrize("blocks", [((0, 2**40),), ((2, 4),), ((0, 0),), ((0, 2.0),), [(0, 4)], (4,)])
def test_the_constructor_keeps_the_same_limits(blocks):
    with pytest.raises(ValueError, match="blocks must"):
        Layout((0, 1), blocks)


def test_offsets_pass_32_bits():
    assert Layout.parse("Ba16b").offset((2**20, 2**20), (2**20 - 1, 2**20 - 1)) == 2**40 - 1
