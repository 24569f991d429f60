"""PyTorch, with its own int8 and int4 kernels."""

from __future__ import annotations

import warnings

import numpy as np
import torch

from benchmarks import machine
from benchmarks.contenders import rotation
from benchmarks.timing import Runner
from benchmarks.workloads import BF16, FP8, S4, S8, U8

DEVICE = "cuda" if machine.on_gpu() else "cpu"
if DEVICE == "cuda" and not torch.cuda.is_available():
    raise ImportError("this build of PyTorch has no CUDA")
torch.set_num_threads(machine.THREADS)


def _tensor(array):
    bits, dtype = {BF16: (np.int16, torch.bfloat16), FP8: (S8, torch.float8_e4m3fn)}.get(array.dtype, (None, None))
    tensor = torch.from_numpy(array) if bits is None else torch.from_numpy(array.view(bits)).view(dtype)
    return tensor.to(DEVICE)


def _read(result):
    return (result.float() if result.dtype == torch.bfloat16 else result).cpu().numpy()


def _runner(call):
    return Runner(call, _read, (lambda _: torch.cuda.synchronize()) if DEVICE == "cuda" else (lambda _: None))


def _int4(w, dtype):
    def pack():
        codes = _tensor(w.weights_t) + 8
        if DEVICE == "cpu":
            return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        codes = codes.to(torch.uint8)
        return torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8 if w.k % 128 == 0 else 4)

    scale = _tensor(w.scale_t).T.to(dtype)
    return w.shared("torch", pack), torch.stack([scale, torch.zeros_like(scale)], -1).contiguous()


def matmul(w):
    src_type, weights_type, dst_type = w.types

    def build(fn, weights):
        x = _tensor(w.src.view(S8) if src_type == U8 else w.src)  # the values are under 128
        supply = rotation(w, weights(x.dtype), lambda tensors: [tensor.clone() for tensor in tensors])
        return _runner(lambda: fn(x, *next(supply)))

    def dense(weights):
        out = _tensor(np.empty((*w.src.shape[:-1], w.n), dst_type))
        return build(lambda x, weights: torch.matmul(x, weights, out=out), lambda _: [weights])

    def int4(x, codes, scale):
        kernel = torch._weight_int4pack_mm if DEVICE == "cuda" else torch._weight_int4pack_mm_for_cpu
        return kernel(x, codes, w.group, scale)

    def int8(dtype):
        return _tensor(w.weights_t), _tensor(w.scale_t)[:, 0].to(dtype)

    def fp8(x, weights, one):
        return torch._scaled_mm(x, weights, one, one, out_dtype=torch.bfloat16)

    if weights_type == S4:
        return {"": lambda: build(int4, lambda dtype: _int4(w, dtype))}
    if w.scaled:
        return {"": lambda: build(torch._weight_int8pack_mm, int8)}
    if weights_type == FP8:
        return {"": lambda: build(fp8, lambda _: (_tensor(w.weights_t).T, torch.ones((), device=DEVICE)))}
    if w.epilogue or (weights_type == S8 and w.batch):
        return {}
    if weights_type == S8:
        return {"": lambda: build(torch._int_mm, lambda _: [_tensor(w.weights_t).T])}
    return {"mm": lambda: dense(_tensor(w.weights)), "mm-t": lambda: dense(_tensor(w.weights_t).mT)}


def inner_product(w):
    def build():
        x, weights, bias, dy = map(_tensor, (w.src, w.weights, w.bias, w.diff_dst))
        if w.direction == "forward":
            return _runner(lambda: torch.nn.functional.linear(x, weights, bias))
        if w.direction == "backward_data":
            return _runner(lambda: dy @ weights)
        out = torch.empty_like(weights)
        return _runner(lambda: (torch.mm(dy.T, x, out=out), dy.sum(0))[0])

    return {"": build} if w.layout in ("nc", "nchw") else {}


def convolution(w):
    """With channels last, where PyTorch has that: for two spatial axes."""
    options = w.shapes.options | {"padding": [low for low, _ in w.shapes.options["padding"]]}
    options["stride"], flat = options.pop("strides"), len(w.shapes.windows) == 1
    convolve = torch.nn.functional.conv1d if flat else torch.nn.functional.conv2d

    def build():
        order = torch.contiguous_format if flat else torch.channels_last
        x, weights, dy = (_tensor(z).contiguous(memory_format=order) for z in (w.src, w.weights, w.diff_dst))
        if w.direction == "forward":
            return _runner(lambda: convolve(x, weights, **options))
        leaves = weights.requires_grad_(), x.requires_grad_()
        return _runner(lambda: torch.autograd.grad(convolve(x, weights, **options), leaves, dy)[0])

    return {"": build} if w.direction in ("forward", "gradient") and w.kind == "f32" else {}


def pooling(w):
    """With channels last."""
    window, stride, padding = zip(*((x.size, x.stride, x.padding[0]) for x in w.shapes.windows), strict=True)
    options = {"kernel_size": window, "stride": stride, "padding": padding}
    options |= {} if w.algorithm == "max" else {"count_include_pad": w.algorithm == "avg_p"}
    pool = torch.nn.functional.max_pool2d if w.algorithm == "max" else torch.nn.functional.avg_pool2d

    def build():
        x, dy = (_tensor(z).contiguous(memory_format=torch.channels_last) for z in (w.src, w.diff_dst))
        if w.direction == "forward":
            return _runner(lambda: pool(x, **options))
        x.requires_grad_()
        return _runner(lambda: torch.autograd.grad(pool(x, **options), x, dy)[0])

    return {"": build}


def attention(w):
    """Heads come before positions, as it likes best. The heads of one query may also go as its positions."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def build(grouped):
        query, key, value, d_out = (_tensor(x).transpose(1, 2).contiguous() for x in w.arrays)
        shape, supply = query.shape, rotation(w, (key, value), lambda cache: [x.clone() for x in cache])
        query = query.reshape(*key.shape[:2], -1, shape[-1]) if grouped else query
        options = {"is_causal": w.causal, "enable_gqa": query.shape[1] != key.shape[1]}

        def gradient():
            inputs = [x.detach().requires_grad_() for x in (query, key, value)]
            return torch.autograd.grad(attend(*inputs, **options), inputs, d_out)[0]

        runner = _runner(gradient if w.direction == "gradient" else lambda: attend(query, *next(supply), **options))
        runner.read = lambda result: _read(result.reshape(shape).transpose(1, 2))
        return runner

    return {"sdpa": lambda: build(False)} | ({"grouped": lambda: build(True)} if w.query[1] == 1 else {})


def inference(w):
    """The form "frozen" is TorchScript's, which folds batch normalization into the convolutions."""

    def build(frozen):
        from benchmarks.models import torch_networks

        def last(x):
            return x.to(memory_format=torch.channels_last) if w.model in ("resnet", "vit") else x

        model = w.shared("torch", lambda: last(torch_networks.Pretrained(w)))
        inputs = [last(torch.from_numpy(x)) for x in w.inputs]
        if frozen:
            with warnings.catch_warnings(action="ignore"):
                model = torch.jit.freeze(torch.jit.trace(model, inputs, check_trace=False))
        call = torch.inference_mode()(lambda: model(*inputs))
        for _ in range(2 * frozen):  # it optimizes during its first calls
            call()
        return _runner(call)

    return {"eager": lambda: build(False)} | ({"frozen": lambda: build(True)} if w.model == "resnet" else {})


def training(w):
    def build():
        from benchmarks.models import torch_networks

        return Runner(*torch_networks.training_step(w))

    return {"eager": build}
