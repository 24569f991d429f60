"""The real oneDNN, with the weights in the layout of its choice."""

from __future__ import annotations

from benchmarks.contenders import rotation
from benchmarks.timing import Runner, Unsupported
from benchmarks.workloads import S4
from tests.support import onednn
from tests.support.onednn import Attributes, Desc, Memory, convolutions

if reason := onednn.unavailable():
    raise ImportError(reason)


def _create(make, *args, **kwargs):
    try:
        return make(*args, **kwargs)
    except onednn.Unimplemented:
        raise Unsupported("no kernel on this processor") from None


def _product(make, *args, **kwargs):
    if (primitive := _create(make, *args, **kwargs)).implementation.startswith("ref"):
        raise Unsupported("only its reference loop, which is not meant to be timed")
    return primitive


def _details(primitive):
    return {"implementation": primitive.implementation}


def _matmul(w, weights):
    attributes = Attributes(scales={"weights": w.scale_t.T}, fpmath=onednn.fpmath_for(w.types[0])) if w.scaled else None
    dst = Desc((*w.src.shape[:-1], w.n), w.types[2])
    return _product(onednn.matmul, w.src, weights, dst=dst, attributes=attributes, weights_tag="any")


def matmul(w):
    def build():
        # Holds the weights as last packed: for the next M, oneDNN mostly wants the same layout again.
        kept = w.shared("onednn", lambda: [Memory.of(w.weights.astype(S4) if w.types[1] == S4 else w.weights)])
        first = _matmul(w, kept[0])
        kept[0] = first["weights"]
        supply = rotation(w, first, lambda _: _matmul(w, Memory(kept[0].desc, kept[0].buffer)))
        return Runner(lambda: next(supply)(), lambda primitive: primitive["dst"].numpy(), details=_details(first))

    return {} if w.narrows or w.epilogue else {"": build}


def inner_product(w):
    """With the weights in the layout of src, and in any."""
    src, weights = (Desc((rows, *w.features), w.dtype, w.layout) for rows in (w.batch, w.oc))

    def build(tag):
        def given():
            return w.shared(("onednn", w.layout), lambda: Memory(weights, w.weights))

        if w.direction == "forward":
            dst, result = Desc((w.batch, w.oc), w.dtype), "dst"
            primitive = _product(onednn.inner_product, Memory(src, w.src), given(), w.bias, dst=dst, weights_tag=tag)
        elif w.direction == "backward_data":
            dst, result = src, "diff_src"
            make = onednn.inner_product_backward_data
            primitive = _product(make, w.diff_dst, given(), diff_src=dst, weights_tag=tag)
        else:
            dst, result = weights, "diff_weights"
            make = onednn.inner_product_backward_weights
            primitive = _product(make, Memory(src, w.src), w.diff_dst, diff_weights=Desc(dst.shape, w.dtype, tag))
        return Runner(primitive, lambda _: primitive[result].to(dst).buffer.view(w.dtype), details=_details(primitive))

    return {"": lambda: build(w.layout), "any": lambda: build("any")}


def copy(w):
    def build():
        src = Memory(Desc(w.shape, "f32", w.source), w.src)
        if w.group_size:
            primitive = _create(onednn.shuffle, src, group_size=w.group_size)
        else:
            primitive = _create(onednn.reorder, src, Desc(w.shape, "f32", w.target))
        return Runner(primitive, lambda _: primitive["dst"].buffer.view("float32"), details=_details(primitive))

    return {"": build}


def convolution(w):
    """In the layouts of its own choice."""
    shapes, options = w.shapes, w.shapes.options

    def build():
        if w.direction == "forward":
            make, inputs, name = convolutions.convolution, (w.src, w.weights), "dst"
            primitive = _product(make, *inputs, dst=Desc(shapes.dst, w.types[2], "any"), **options)
        elif w.direction == "backward_data":
            make, inputs, name = convolutions.convolution_backward_data, (w.diff_dst, w.weights), "diff_src"
            primitive = _product(make, *inputs, diff_src=Desc(shapes.src, w.types[0], "any"), **options)
        else:
            make, inputs, name = convolutions.convolution_backward_weights, (w.src, w.diff_dst), "diff_weights"
            primitive = _product(make, *inputs, shape=shapes.weights, **options)
        return Runner(primitive, lambda _: primitive[name].numpy(), details=_details(primitive))

    return {} if w.direction == "gradient" else {"": build}
