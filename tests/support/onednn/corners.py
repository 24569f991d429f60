"""The problems on which jdnn differs from oneDNN on purpose. Run as a module, it prints oneDNN's answers as JSON."""

from __future__ import annotations

import json

import numpy as np

from tests.support.onednn.memory import Desc, Memory
from tests.support.onednn.primitives import Attributes, matmul
from tests.support.reference import TYPES

UNWRITTEN = 7
"""What dst holds before a product."""

f32 = np.float32
_ONE, _LONG = f32([[1]]), np.full((1, 4201), 127, np.int8)
_SMALL, _SCALE = (np.ones((1, 2), np.uint8), np.ones((2, 2), np.int8)), f32([[1, 4]])

PROBLEMS = {  # the operands of a product, or the one of a reorder; and the options
    "an empty sum": ((np.ones((1, 0), f32), np.ones((0, 1), f32), 5 * _ONE), {}),
    "NaN to an integer": ((np.full(1, np.nan, f32),), {"dst": "s8"}),
    "relu of NaN": ((np.nan * _ONE, _ONE), {"post_ops": [("relu",)]}),
    "an int32 result": ((_LONG, _LONG.T - 64, np.int32([[2]])), {"dst": "s32"}),
    "pairs of int8 products": ((np.full((1, 4), 200, np.uint8), np.full((4, 1), 100, np.int8)), {"dst": "s32"}),
    "overflow to int32": ((f32([3e9, -3e9]),), {"dst": "s32"}),
    "overflow to e4m3": ((f32([1000, 448]),), {"dst": "f8_e4m3"}),
    "rounding to e4m3": ((f32([17.001, 17]),), {"dst": "f8_e4m3"}),
    "dst scales by column": (_SMALL, {"scales": {"dst": _SCALE}}),
    "weight scales by row": (_SMALL, {"scales": {"weights": _SCALE.T}}),
}


def answer(x, w=None, bias=None, *, dst="f32", **attributes):
    if w is None:
        return Memory.of(x).to(Desc(x.shape, dst)).numpy()
    desc = Desc((len(x), w.shape[1]), dst)
    primitive = matmul(x, w, bias, dst=desc, attributes=Attributes(**attributes))
    primitive["dst"].buffer[:] = Memory.of(np.full(desc.shape, UNWRITTEN, TYPES[dst])).buffer
    return primitive()["dst"].numpy()


if __name__ == "__main__":
    answers = {name: answer(*operands, **options) for name, (operands, options) in PROBLEMS.items()}
    print(json.dumps({name: values.astype(np.float64).ravel().tolist() for name, values in answers.items()}))
