"""Models packed by their makers' own packages, and read back with the values that those dequantize to."""

import importlib.util
import json
import runpy
from pathlib import Path

import gguf
import numpy as np
import pytest

import jdnn
from tests.support.pretrained import write_folder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WEIGHTS = np.random.default_rng(0).normal(size=(96, 256)).astype(np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def loaded(folder, tensors, **settings):
    """The values of a layer of PyTorch's `tensors`."""
    from safetensors.torch import save_file

    save_file({f"layer{name}": x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    (t,) = jdnn.load_pretrained(folder).values()
    return jdnn.dequantize(t)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_gguf(tmp_path, name):
    kind, writer = gguf.GGMLQuantizationType[name], gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    blocks = gguf.quantize(WEIGHTS, kind)
    writer.add_custom_alignment(256)
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    np.testing.assert_array_equal(jdnn.dequantize(jdnn.load_pretrained(tmp_path)["w"]), gguf.dequantize(blocks, kind))


@pytest.mark.parametrize(("bits", "mode"), [*((bits, "affine") for bits in (2, 3, 4, 5, 6, 8)), (4, "mxfp4")])
def test_mlx(tmp_path, bits, mode):
    mx = pytest.importorskip("mlx.core")
    settings = {"group_size": 64 if mode == "affine" else 32, "bits": bits, "mode": mode}
    parts = mx.quantize(mx.array(WEIGHTS.reshape(2, 48, 256)), **settings)
    write_folder(tmp_path, {}, {"quantization": settings})
    tensors = dict(zip(("layer.weight", "layer.scales", "layer.biases"), parts, strict=False))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), tensors)
    expected = np.array(mx.dequantize(*parts, **settings).astype(mx.float32))
    # Its scales are float32 here, so the product is rounded, unless it is fused with the addition.
    np.testing.assert_allclose(jdnn.dequantize(jdnn.load_pretrained(tmp_path)["layer.weight"]), expected, 0, 2**-21)


@pytest.mark.parametrize(
    ("kind", "nested", "storage", "columns"),
    [("nf4", False, "uint8", 256), ("nf4", True, "bfloat16", 256), ("fp4", True, "uint8", 96)],
)
def test_bitsandbytes(tmp_path, torch, kind, nested, storage, columns):
    functional = pytest.importorskip("bitsandbytes.functional")
    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": getattr(torch, storage)}
    packed, state = functional.quantize_4bit(torch.tensor(WEIGHTS[:, :columns]), **options)
    tensors = {".weight": packed} | {f".weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    expected = functional.dequantize_4bit(packed, state).numpy()
    np.testing.assert_allclose(loaded(tmp_path, tensors, quant_method="bitsandbytes"), expected, rtol=2**-22)


def test_awq(tmp_path, torch):
    if (package := importlib.util.find_spec("awq")) is None:
        pytest.skip("needs autoawq")
    # Importing the whole package would import its training libraries too.
    dequantize_gemm = runpy.run_path(str(Path(package.origin).parent / "utils" / "packing_utils.py"))["dequantize_gemm"]

    torch.manual_seed(0)
    packed, zeros = (torch.randint(-(2**31), 2**31, (rows, 12), dtype=torch.int32) for rows in (256, 2))
    scales = torch.randn(2, 96).half()
    tensors = {".qweight": packed, ".qzeros": zeros, ".scales": scales}
    got = loaded(tmp_path, tensors, quant_method="awq", bits=4, group_size=128, version="GEMM")
    np.testing.assert_array_equal(got, dequantize_gemm(packed, zeros, scales.float(), 4, 128).T)


@pytest.mark.parametrize(
    ("format", "weights", "scales"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 128}, (96, 2)),
        *(("pack-quantized", {"num_bits": b, "group_size": 32, "symmetric": False}, (96, 8)) for b in (3, 4, 6, 8)),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}, (96, 1)),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}, (96, 1)),
        ("float-quantized", {"type": "float", "strategy": "tensor"}, (1,)),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [32, 128]}, (3, 2)),
    ],
)
def test_compressed_tensors(tmp_path, torch, format, weights, scales):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    state = {"weight": torch.tensor(WEIGHTS), "weight_scale": torch.rand(scales) / 4 + 0.05}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-3, 3, scales, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(format)
    packed = compressor.compress(state, scheme)
    settings = {"format": format, "config_groups": {"group_0": scheme.model_dump(mode="json")}}
    got = loaded(tmp_path, {f".{name}": x for name, x in packed.items()}, quant_method="compressed-tensors", **settings)
    np.testing.assert_array_equal(got, compressor.decompress(packed, scheme)["weight"])


def test_gpt_oss(tmp_path, torch):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    torch.manual_seed(0)
    blocks = torch.randint(0, 256, (2, 96, 8, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (2, 96, 8), dtype=torch.uint8)
    got = loaded(tmp_path, {"_blocks": blocks, "_scales": scales}, quant_method="mxfp4")
    np.testing.assert_array_equal(got, mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT)


@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(tmp_path, torch, bits, format):
    pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    torch.manual_seed(0)
    layer = TorchLinear(bits=bits, group_size=64, sym=False, desc_act=True, in_features=256, out_features=96)
    for packed in (layer.qweight, layer.qzeros):
        packed.random_(-(2**31), 2**31)
    layer.scales.normal_()
    layer.g_idx.copy_(torch.randperm(256) // 64)
    tensors = {f".{name}": getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
    got = loaded(tmp_path, tensors, quant_method="gptq", bits=bits, group_size=64, checkpoint_format=format)
    if format == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.scales = layer.scales.float()
    np.testing.assert_array_equal(got, layer.dequantize_weight().T)
