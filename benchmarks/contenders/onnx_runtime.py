"""ONNX Runtime. The weights are initializers, which it prepacks."""

from __future__ import annotations

import functools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from benchmarks import machine
from benchmarks.models import onnx_files
from benchmarks.timing import Runner
from benchmarks.workloads import F32, S4, U8


def _node(w):
    """The operator and its constant inputs."""
    if not w.scaled:
        return helper.make_node("MatMul" if w.kind == "f32" else "MatMulInteger", ["x", "w"], ["y"]), {"w": w.weights}
    bits, block = 4 if w.types[1] == S4 else 8, np.gcd(w.k, 128).item()
    codes = w.weights_t.view(U8) + U8.type(2 ** (bits - 1))
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    attributes = {"K": w.k, "N": w.n, "bits": bits, "block_size": block, "accuracy_level": 4 if w.narrows else 1}
    node = helper.make_node("MatMulNBits", ["x", "w", "scale"], ["y"], domain="com.microsoft", **attributes)
    return node, {"w": codes.reshape(w.n, w.k // block, -1), "scale": np.repeat(w.scale_t, w.group // block, axis=1)}


def _external(name, value):
    """An initializer whose values are handed over in memory, which saves serializing them."""
    tensor = TensorProto(name=name, dims=value.shape, data_type=helper.np_dtype_to_tensor_dtype(value.dtype))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    return tensor


def _session(w):
    node, constants = _node(w)
    x, y = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in (("x", w.types[0]), ("y", w.types[2]))
    )
    initializers = [_external(name, value) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "product", [x], [y], initializers)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = machine.THREADS, 3
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, constants.values()))
    options.add_external_initializers(list(constants), values)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def matmul(w):
    def build():
        session, x = w.shared(("onnxruntime", w.kind), lambda: _session(w)), w.src
        y = np.empty((*x.shape[:-1], w.n), w.types[2])
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        return Runner(lambda: session.run_with_iobinding(binding), lambda _, inputs=x: y)

    # It has no bfloat16 products on the CPU, and a session cannot swap its weights.
    return {"": build} if w.types[0] in (F32, U8) and not (w.streaming or w.epilogue) else {}


def inference(w):
    def build(form):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = machine.THREADS, 3
        session = onnxruntime.InferenceSession(onnx_files.path_of(w, form), options, ["CPUExecutionProvider"])
        inputs = dict(zip(onnx_files.input_names(w), w.inputs, strict=True))
        return Runner(lambda: session.run(None, inputs)[0])

    return {form: functools.partial(build, form) for form in onnx_files.forms(w)}
