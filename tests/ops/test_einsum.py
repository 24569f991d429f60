"""`jdnn.dot_general` and `jdnn.einsum` as drop-ins."""

import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jdnn
from tests.support.programs import KERNEL, assert_close, normal, on_cpu, operations

PRODUCTS = [
    pytest.param("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4), marks=pytest.mark.quick),
    ("bshd,hde->ebs", (2, 3, 2, 4), (2, 4, 5)),
    ("kj, ik", (3, 4), (2, 3)),
    ("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
    ("a...k,kB", (2, 3, 4), (4, 5)),
    ("i,i", (7,), (7,)),
    ("bi,bi->b", (3, 7), (3, 7)),
    ("ij,jk->ik", (3, 0), (0, 2)),
]
OTHERS = [
    ("ii,ij->j", (3, 3), (3, 2)),
    ("ij,jk->k", (2, 3), (3, 4)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("i,j->ij", (2,), (3,)),
    ("ij->j", (2, 3)),
    ("ij,i,j->ij", (2, 3), (2,), (3,)),
]
CHAINS = [
    ("ij,jk,kl->il", (2, 3), (3, 4), (4, 2)),
    ("kn,bk,n->bn", (4, 3), (50, 4), (3,)),  # the cheapest path scales the weights first
    ("kn,bk,k->bn", (4, 3), (50, 4), (4,)),
    ("ij,...i,...j", (3, 4), (2, 5, 3), (5, 4)),
    ("ij,jk,l->kl", (2, 3), (3, 4), (5,)),
    ("ij,jjm,,ik->k", (2, 3), (3, 3, 2), (), (2, 4)),
]


@pytest.mark.parametrize(("subscripts", "lhs", "rhs"), PRODUCTS)
def test_einsum_runs_products_itself(subscripts, lhs, rhs, forced):
    args, f = normal(lhs, rhs), functools.partial(jdnn.einsum, subscripts)
    assert_close(f(*args), np.einsum(subscripts, *(x.astype(np.float64) for x in args)))
    assert operations(f, *args) == {"matmul": 1}


@pytest.mark.parametrize("case", OTHERS, ids=lambda case: case[0])
def test_einsum_hands_the_rest_to_jax(case):
    (subscripts, *shapes), first = case, jdnn.quantize(normal(case[1])[0], "int8", scale=2**-5)
    rest = normal(*shapes[1:])
    assert_close(
        jdnn.einsum(subscripts, first, *rest), np.einsum(subscripts, np.asarray(jdnn.dequantize(first)), *rest)
    )
    with pytest.raises(NotImplementedError, match="only JAX can"):
        jdnn.einsum(subscripts, first, *rest, implementation=KERNEL)


@pytest.mark.parametrize("case", CHAINS, ids=lambda case: case[0])
@pytest.mark.usefixtures("strict")
def test_a_packed_operand_among_many_stays_packed(case):
    (subscripts, *shapes), f = case, functools.partial(jdnn.einsum, case[0], implementation=KERNEL)
    first, *rest = normal(*shapes)
    first = jdnn.quantize(first, "int4", scale=2**-3)
    assert_close(jax.jit(f)(first, *rest), np.einsum(subscripts, np.float64(jdnn.dequantize(first)), *rest))
    assert sum("int4" in decision.problem for decision in jdnn.explain(f, first, *rest)) == 1


def test_random_einsums_keep_an_operand_packed_if_any_of_its_axes_is_summed():
    r, sizes = random.Random(0), dict(zip("abcde", (2, 3, 4, 5, 30), strict=True))
    for trial in range(60):
        terms = ["".join(r.sample("abcde", r.randint(1, 3))) for _ in range(r.randint(3, 5))]
        labels, at = sorted(set("".join(terms))), r.randrange(len(terms))
        result = "".join(r.sample(labels, r.randint(0, min(2, len(labels)))))
        subscripts, arrays = f"{','.join(terms)}->{result}", normal(*([sizes[c] for c in term] for term in terms))
        arrays[at] = np.int8(arrays[at] * 20)
        operands = [jdnn.Tensor(x) if i == at else x for i, x in enumerate(arrays)]
        f = functools.partial(jdnn.einsum, subscripts, optimize=r.choice(["auto", "greedy", False]))
        packed = any("int8" in decision.problem for decision in jdnn.explain(f, *operands))
        assert packed == bool(set(terms[at]) - set(result)), subscripts
        if trial % 10 == 0:
            assert_close(jax.jit(f)(*operands), np.einsum(subscripts, *map(np.float64, arrays)), 1e-4)


def test_types_sublists_and_gradients_with_two_packed_operands():
    x, up, down = normal((3, 8), (8, 16), (16, 4))
    x, up, down = x.astype(jnp.bfloat16), jdnn.prepack(up, "int8"), jdnn.pack(down.astype(jnp.bfloat16), "Ba8b")

    def both(einsum, up, down):
        y, pull_back = jax.vjp(lambda x: einsum(x, [0, 1], up, [1, 2], down, [2, 3], 2, [], [3, 0]), x)
        return y, *pull_back(y)

    ours = functools.partial(both, jdnn.einsum)
    found, want = jax.jit(ours)(up, down), both(jnp.einsum, jdnn.dequantize(up, x.dtype), jdnn.unpack(down))
    assert [y.dtype for y in found] == [y.dtype for y in want]
    assert_close(found, want, 2**-5)
    assert operations(ours, up, down) == {"matmul": 2, "matmul_backward_data": 2}


@pytest.mark.quick
def test_a_chain_with_a_symbolic_size_can_be_exported():
    x, w, gain = normal((5, 4), (4, 3), (3,))
    f = jax.jit(lambda x: jdnn.einsum("bk,kn,n->bn", x, jdnn.pack(w, "ba"), gain, precision="highest"))
    exported = jax.export.export(f)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), x.dtype))
    assert_close(exported.call(x), x @ w * gain)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "is_left"),
    [
        ("ib,ib->b", [(512, 512)] * 2, "float32", True),
        ("btd,btd->d", [(8, 64, 256)] * 2, "float32", True),
        ("nij,nj->ni", [(9999, 3, 3), (9999, 3)], "float32", True),
        ("nij,njk->nik", [(9999, 3, 3)] * 2, "float32", True),
        ("ij,ji->", [(512, 512)] * 2, "float32", True),
        ("bi,bi->b", [(512, 512)] * 2, "bfloat16", True),
        ("bi,bi->b", [(512, 512)] * 2, "float32", False),
        ("ikb,kjb->ijb", [(16, 8, 512), (8, 2, 512)], "float32", False),
        ("nij,njk->nik", [(9999, 8, 8)] * 2, "float32", False),
        ("nij,nj->ni", [(99, 64, 64), (99, 64)], "float32", False),
        ("bqhd,bkhd->bhqk", [(2, 64, 8, 16)] * 2, "float32", False),
        ("bqhd,bkhd->bhqk", [(2, 1, 8, 64), (2, 512, 8, 64)], "bfloat16", False),
    ],
)
@on_cpu
def test_products_without_reuse_are_left_to_xla(subscripts, shapes, dtype, is_left):
    args, f = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes], functools.partial(jdnn.einsum, subscripts)
    (decision,) = jdnn.explain(f, *args)
    assert decision.implementation == ("xla" if is_left else KERNEL)
    assert not is_left or "no kernel would pay" in decision.declined[0][1]
    assert jdnn.explain(f, *args, implementation=KERNEL)[0].implementation == KERNEL


@pytest.mark.parametrize("subscripts", ["ib,ib->b", "cba,acb->b", "ab,cba->cb", "dacb,ab->dbc"])
def test_what_is_left_to_xla_is_the_dot_of_jnp_einsum(subscripts):
    terms = subscripts.partition("-")[0].split(",")
    args = [jax.ShapeDtypeStruct([ord(label) - 95 for label in term], "float32") for term in terms]

    def dots(einsum):
        text = jax.jit(functools.partial(einsum, subscripts)).lower(*args).as_text()
        return re.findall(r"dot_general %\S+ %\S+ (.*), precision.* : (.*)", text)

    assert dots(functools.partial(jdnn.einsum, implementation="xla")) == dots(jnp.einsum) != []


def test_einsum_takes_sublists():
    x, w = normal((2, 3), (3, 4))
    assert_close(jdnn.einsum(x, [0, 1], jdnn.pack(w, "Ba8b"), [1, 2], precision="highest"), x @ w)


@pytest.mark.parametrize("subscripts", ["ij,jk->iz", "ij,jk->ii", "ijk,jk", "ij,ik", "...j,jk->k...k"])
def test_einsum_refuses_what_jax_refuses(subscripts):
    args = normal((2, 3), (3, 4))
    with pytest.raises((ValueError, TypeError)) as theirs:
        jnp.einsum(subscripts, *args)
    with pytest.raises(theirs.type):
        jdnn.einsum(subscripts, *args)


def test_packed_weights_on_either_side(forced):
    x, w = normal((3, 16), (16, 8))
    w = jdnn.prepack(w, "int4", group_size=8)
    f = functools.partial(jdnn.einsum, "kn,mk->nm")
    assert_close(f(w, x), (x @ np.asarray(jdnn.dequantize(w))).T)
    assert " x int4" in jdnn.explain(f, w, x)[0].problem


def test_grad_of_dot_general_with_scattered_axes(forced):
    args, numbers = normal((4, 2, 3, 5), (5, 6, 4, 2)), (((3, 0), (0, 2)), ((1,), (3,)))

    def both(dot):
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(dot(x, w, numbers)).sum(), (0, 1)))(*args)

    assert_close(both(jdnn.dot_general), both(jax.lax.dot_general))


@pytest.mark.parametrize(
    "numbers",
    [(((0,), (0,)), ((), ())), (((1,), ()), ((), ())), (((2,), (0,)), ((), ())), (((1,), (0,)), ((1,), (0,)))],
)
def test_dot_general_refuses_what_jax_refuses(numbers):
    with pytest.raises(TypeError, match="dot_general"):
        jdnn.dot_general(*normal((1, 3), (3, 4)), numbers)


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred", "ours"),
    [
        ("bfloat16", "bfloat16", None, True),
        ("bfloat16", "bfloat16", "float32", True),
        ("int8", "int8", "int32", True),
        ("float8_e4m3fn", "float8_e4m3fn", "bfloat16", True),
        ("int8", "int8", None, False),
        ("int32", "int32", None, False),
        ("bool", "bool", None, False),
        ("complex64", "complex64", None, False),
        ("int32", "float32", None, False),
    ],
)
def test_types_are_those_of_jax(lhs, rhs, preferred, ours):
    x, w = np.arange(6).reshape(2, 3).astype(lhs), (np.arange(12).reshape(3, 4) % 5 * 16).astype(rhs)
    numbers = (((1,), (0,)), ((), ()))

    def both(einsum, dot, x, w):
        return einsum("ij,jk", x, w, preferred_element_type=preferred), dot(x, w, numbers, None, preferred)

    f = functools.partial(both, jdnn.einsum, jdnn.dot_general)
    found, want = jax.jit(f)(x, w), jax.jit(functools.partial(both, jnp.einsum, jax.lax.dot_general))(x, w)
    assert [y.dtype for y in found] == [y.dtype for y in want]
    assert_close(found, want, 0)
    assert operations(f, x, w)["matmul"] == 2 * ours


@on_cpu
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_out_sharding(dtype):
    x, w = np.arange(32, dtype=dtype).reshape(4, 8), np.ones((8, 4), dtype)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))):
        y = jdnn.einsum("mk,kn->nm", jax.device_put(x, P(None, "d")), jax.device_put(w, P("d")), out_sharding=P("d"))
    assert_close(y, (x @ w).T, 0)
    assert jax.typeof(y).sharding.spec == P("d", None)


@pytest.mark.usefixtures("strict")
def test_as_a_flax_layers_dot_general():
    nnx = pytest.importorskip("flax.nnx")
    (x,) = normal((2, 3, 4))

    def gradient(dot):
        def loss(x):
            return jnp.sin(
                nnx.LinearGeneral((3, 4), 5, axis=(1, 2), kernel_init=init, dot_general=dot, rngs=nnx.Rngs(0))(x)
            ).sum()

        return jax.value_and_grad(loss)

    def init(key, shape, dtype):
        return jnp.asarray(normal(shape, seed=1)[0])

    assert operations(gradient(jdnn.dot_general), x) == {"matmul": 1, "matmul_backward_data": 1}
    assert_close(jax.jit(gradient(jdnn.dot_general))(x), jax.jit(gradient(jax.lax.dot_general))(x))
