"""Productions for what lies between the products of a training step: loops, groups, gathers and outer products."""

from tests.fuzz_programs.productions import binary, production, unary


@production(2)
def recurrence(g):
    shape = (g.pick(5, 33), *g.batch(1), g.length())
    x, gate, start = g.of(shape), g.operand(shape[1:]), g.of(shape[1:])
    decay = g.let(g.pick(f"nn.sigmoid({g.of(shape)})", f"jnp.broadcast_to(jnp.tanh({g.operand(shape)}), {shape})"))
    step = g.pick(
        *["h * s[0] + s[1]"] * 3,
        f"jnp.tanh(h * {gate} + s[1]) * s[0]",
        "jnp.maximum(h, s[1]) * s[0]",
        "nn.relu(h * s[0]) - s[1][..., :1]",
        "h[..., ::-1] * s[0] + s[1]",
        "h.mean(-1, keepdims=True) * s[0] + s[1]",
    )
    body = f"lambda h, s: (n := ({step}).astype(h.dtype), {g.pick('n', 'h', 'n * s[0]')})"
    g.let(f"lax.scan({body}, {start}, ({decay}, {x}), reverse={g.chance(0.3)})[{g.pick(0, 1, 1)}]")


@production(1)
def recurrent_layer(g):
    batch, k, n = g.pick(2, 24), g.length(), g.pick(g.length(), 160)
    xs, w, u = g.of((g.pick(2, 9, 33), batch, k)), g.weights((n, n), n), g.weights((k, n), k)
    step = g.pick(f"jnp.tanh(h @ {w} + x @ {u})", f"h * nn.sigmoid(h @ {w}.T) + x @ {u}")
    body = f"lambda h, x: (n := ({step}).astype(h.dtype), {g.pick('n', f'n @ {w}')})"
    g.let(f"lax.scan({body}, {g.of((batch, n))}, {xs}, reverse={g.chance(0.3)})[1]")


@production(2)
def group_normalization(g):
    x = g.any([3, 4]) if g.chance(0.6) else g.of((*g.batch(1), 8, 12, g.length()))
    groups, last = g.pick(1, 2, 4), x.ndim - 1
    shape, axes = g.pick(
        ((*x.shape[:-1], groups, -1), (*range(1, last), last + 1)),
        ((x.shape[0], groups, -1), 2),
        ((x.shape[0], groups, -1, *x.shape[2:]), tuple(range(2, last + 2))),
        (x.shape, tuple(range(1, last))),
    )
    grouped = g.let(f"{x}.reshape({shape})")
    centred = g.let(f"{grouped} - {grouped}.mean({axes}, keepdims=True)")
    scaled = g.let(f"{centred} * lax.rsqrt(jnp.square({centred}).mean({axes}, keepdims=True) + 0.01)")
    g.pick(unary, binary)(g, g.let(f"{scaled}.reshape({x.shape})"))


@production(1)
def resizing(g):
    x = g.any([3, 4])
    shape = tuple(n * g.pick(1, 1, 2, 3) + g.chance(0.1) for n in x.shape)
    g.let(f"jax.image.resize({x}, {shape}, 'nearest')")


@production(1)
def skip_connection(g):
    (down, across), unit = (g.pick(1, 2, 2, 3) for _ in "hw"), g.pick(8, 12, 16, 4)
    x = g.of((g.pick(1, 2), g.pick(4, 7), 8, unit * g.pick(1, 1, 2, 3)))
    size = (x.shape[0], down * x.shape[1], across * x.shape[2])
    up = g.pick(
        f"{x}.repeat({down}, 1).repeat({across}, 2)", f"jax.image.resize({x}, {(*size, x.shape[3])}, 'nearest')"
    )
    pieces = [up, f"{g.of((*size, unit * g.pick(1, 1, 2)))}.astype({x}.dtype)"][:: g.pick(1, -1)]
    g.let(f"jnp.concatenate([{', '.join(pieces)}], -1)")


@production(1)
def flipped_filter(g):
    channels, size = g.pick(8, 20), g.pick(2, 3)
    x = g.of((g.pick(1, 2), 6, g.pick(5, 8), channels))
    w = f"{g.weights((size, size, channels, channels), size * size * channels)}.astype({x}.dtype)"
    placing = f"{(g.pick(1, 2),) * 2}, 'SAME', dimension_numbers=('NHWC', 'HWIO', 'NHWC')"
    flipped = f"lax.conv_general_dilated({x}, jnp.flip({w}, {g.pick(0, 1, (0, 1), (0, 2), 3)}), {placing})"
    g.let(g.pick(flipped, f"lax.conv_transpose({x}, {w}, {placing}, transpose_kernel=True)"))


@production(1)
def squeeze_and_excite(g):
    channels = g.pick(g.length(), 48)
    x, w = g.of((g.pick(1, 2), 24, g.pick(7, 24), channels)), g.weights((1, 1, channels, g.pick(4, 16)), channels)
    gates = g.let(f"nn.sigmoid({x}.mean({g.pick((1, 2), (1, 2), (0, 1, 2), 1, 3)}, keepdims=True))")
    placing = f"{(g.pick(1, 1, 1, 2),) * 2}, 'SAME', dimension_numbers=('NHWC', 'HWIO', 'NHWC')"
    g.let(f"lax.conv_general_dilated({x} * {gates}, {w}.astype({x}.dtype), {placing})")


@production(1)
def messages(g):
    nodes, edges, k = g.pick(5, 40), g.pick(30, 600), g.pick(g.length(), 96)
    x, mode = g.of((nodes, k)), g.pick("None", "'clip'", "'fill', fill_value=0.5")
    ends = [f"(jnp.arange({edges}) * (one + {i}) % {nodes + g.pick(-2, 0, 3)} - {g.pick(0, 0, 2)})" for i in (2, 6)]
    pieces = [f"{x}.at[{own}].get(mode={mode})" for own in ends] + [g.of((edges, 8))] * g.chance(0.3)
    joined = g.let(f"jnp.concatenate([{', '.join(pieces[: g.pick(1, 2, 3)])}], -1)")
    h = g.let(f"{joined} @ {g.weights((joined.shape[-1], 48), joined.shape[-1])}")
    h = unary(g, h) if g.chance(0.5) else h
    g.let(f"jax.ops.segment_sum({h}, {ends[0]}, {nodes}, mode={g.pick(None, 'clip')!r}) / 8")


@production(1)
def outer_product(g):
    batch, m, n = g.pick(1, 3, 8), g.length(), g.length()
    result = g.pick("bij", "jbi", "bji")
    outer = g.let(f"jnp.einsum('bi,bj->{result}', {g.of((batch, m))}, {g.of((batch, n))})")
    for _ in range(g.pick(0, 1, 2)):
        outer = g.let(g.pick(f"{outer} ** 2", f"{outer} * {g.operand(outer.shape)}", f"jnp.tanh({outer})"))
    given, kept = g.pick(("b", "ij"), ("bj", "bi"), ("ij", "b"), ("bi", "i"))
    weights = g.of(tuple({"b": batch, "i": m, "j": n}[axis] for axis in given))
    axes = g.pick(0, (0, 1), (1, 2), None)
    g.let(g.pick(f"{outer}.mean({axes})", f"jnp.einsum('{result},{given}->{kept}', {outer}, {weights}) / 8"))
