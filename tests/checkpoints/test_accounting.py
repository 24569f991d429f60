"""`load_pretrained` accounts for every tensor and every setting: it gives the values, or refuses by name."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest

import jdnn
from tests.support import pretrained
from tests.support.pretrained import E2M1, awq, compressed_tensors, fp8, gpt_oss, gptq, mlx, nf4, write_folder

MAKERS = [gptq, awq, compressed_tensors, fp8, gpt_oss, mlx, nf4]
VECTOR, MATRIX = np.ones(4, np.float32), np.ones((4, 8), np.float32)
dequantized = jax.jit(jdnn.dequantize)


def load(folder, model, tensors=(), **settings):
    """A `model` with other `tensors` and `settings`. None removes one."""
    own, config, _ = model
    ((key, stated),) = config.items()
    kept = {name: x for name, x in (own | dict(tensors)).items() if x is not None}
    return jdnn.load_pretrained(write_folder(folder, kept, {key: stated | settings}))


def assert_values(loaded, values, name="layer.weight", rtol=0):
    assert list(loaded) == [name]
    np.testing.assert_allclose(dequantized(loaded[name]), values.astype(np.float32), rtol)


def with_weights(model, **settings):
    """The `config_groups` of a compressed-tensors model, with other settings for its layer's weights."""
    groups = model[1]["quantization_config"]["config_groups"]
    return groups | {"group_1": groups["group_1"] | {"weights": groups["group_1"]["weights"] | settings}}


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        *(({"x.w": MATRIX.astype(t)}, "x.w") for t in ("int8", "uint8", "int16", "int32", ml_dtypes.float8_e5m2)),
        ({"x.weight": MATRIX.astype(np.int64)}, "x.weight"),
        ({"x.packed": VECTOR.astype(np.uint8)}, "x.packed"),
        ({"x.weight": MATRIX, "x.scale": VECTOR}, "x.scale"),
        ({"x.w": MATRIX, "x.w_offset": VECTOR}, "x.w_offset"),
        ({"x.weight_scale_2": VECTOR}, "x.weight_scale_2"),
        ({"x.zeros": MATRIX}, "x.zeros"),
        ({"layer.pre_quant_scale": VECTOR}, "layer.pre_quant_scale"),
        ({"layer.something_new": VECTOR}, "layer.something_new"),
    ],
)
def test_what_could_be_codes_or_scales_is_refused_by_name(tmp_path, make, tensors, name):
    with pytest.raises(ValueError, match=f"tensor '{name}': it could .* no part of a"):
        load(tmp_path, make(), tensors)


@pytest.mark.parametrize("make", MAKERS)
def test_what_models_have_besides_weights_comes_as_arrays(tmp_path, make):
    floats = """layer.bias layer_bias layer.input_scale layer.activation_scale layer.input_scale_ub attn.k_scale
        logit_scale norm.scale block.layer_scale router.per_expert_scale gate.e_score_correction_bias conv.weight_g
        rnn.weight_ih_l0 rotary_emb.inv_freq"""
    tensors = dict.fromkeys(floats.split(), VECTOR) | {"gate.weight": MATRIX, "conv.weight_v": MATRIX}
    tensors |= {"position_ids": MATRIX.astype(np.int32), "h.0.attn.bias": MATRIX.astype(np.uint8), "mask": MATRIX > 0}
    tensors |= {"layer.input_zero_point": np.ones(1, np.int8), "indices": MATRIX.astype(np.int64)}
    tensors |= {"mlp.act.scales": VECTOR} if make is awq else {}
    loaded = load(tmp_path, make(), tensors)
    assert loaded.keys() == {"layer.weight", *tensors}
    assert all(np.array_equal(loaded[name], x) for name, x in tensors.items())


def test_without_settings_narrow_types_are_values_unless_a_scale_is_beside_them(tmp_path):
    tensors = {"a.weight": MATRIX.astype(ml_dtypes.float8_e4m3fn), "b.weight": MATRIX, "b.scale": VECTOR}
    assert jdnn.load_pretrained(write_folder(tmp_path, tensors)).keys() == tensors.keys()
    with pytest.raises(ValueError, match=r"'a\.scale_weight'.*of 'a\.weight'.*needs the settings"):
        jdnn.load_pretrained(write_folder(tmp_path, tensors | {"a.scale_weight": VECTOR}))


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("value", ["hadamard", True, 3])
def test_an_unknown_setting_is_refused_by_name(tmp_path, make, value):
    with pytest.raises(ValueError, match=r"the setting 'rotation' in config\.json could change the weights"):
        load(tmp_path, make(), rotation=value)
    assert "layer.weight" in load(tmp_path, make(), rotation=None, transform_config={})


CT = compressed_tensors()
CT_BYTES = ({"layer.weight": MATRIX.astype(np.int8), "layer.weight_scale": MATRIX[:, :1]}, *CT[1:])
ASYMMETRIC_BYTES = CT[1]["quantization_config"]["config_groups"] | {"group_0": {"weights": {"symmetric": False}}}
STATE = "layer.weight.quant_state.bitsandbytes__nf4"
REFUSED = [
    (fp8(), {"layer.weight_scale_inv": None}, {}, r"must have the tensor 'layer\.weight_scale_inv'"),
    (fp8(), {"layer.scale": VECTOR}, {}, r"'layer\.scale': it could be scales"),
    (fp8(), {"layer.weight": np.ones((130, 200), np.int8)}, {}, "int8 must be pairs of FP4 codes"),
    (fp8(), {}, {"weight_scale_semantics": "log"}, "weight_scale_semantics.*got 'log'"),
    (fp8(), {}, {"weight_scale_method": "block"}, "weight_scale_semantics.*got None"),
    (fp8(), {}, {"dynamic": {"a": {"weight_scale_semantics": "inverse"}}}, "the same for all layers"),
    (fp8(), {}, {"dynamic": {"a": {"weight_block_size": [100, 100]}}}, "a scale for each tile"),
    (fp8(), {}, {"fmt": "e4m3fnuz"}, "fmt.*got 'e4m3fnuz'"),
    (gptq(), {}, {"dynamic": {"+:a": {"adapter": {"rank": 8}}}}, "the setting 'adapter'"),
    (gptq(), {}, {"dynamic": {"+:a": {"format": "gptq_v2"}}}, "format.*got 'gptq_v2'"),
    (gptq(), {}, {"is_marlin_format": True}, "is_marlin_format"),
    (gptq(), {}, {"method": "qqq"}, "method.*got 'qqq'"),
    (gptq(act_order=True), {"layer.g_idx": None}, {}, r"'layer\.g_idx', as desc_act is true"),
    (gptq(), {"layer.g_idx": None}, {"dynamic": {"a": {"desc_act": True}}}, "as desc_act is true"),
    (gptq(act_order=True), {"layer.g_idx": np.full(128, -1, np.int32)}, {}, "g_idx must put 32 inputs"),
    *(
        (gptq(bits=bits, sym=True, format=stored), {}, {"sym": True, "checkpoint_format": stated}, f"to {stored}$")
        for bits in (2, 3, 4, 8)
        for stored, stated in (("gptq", "gptq_v2"), ("gptq_v2", "gptq"))
    ),
    (awq(), {"layer.g_idx": np.zeros(128, np.int32)}, {}, r"'layer\.g_idx': it could change"),
    (awq(), {}, {"format": "gemv"}, "got 'gemv'"),
    (awq(), {}, {"backend": "llm-awq"}, "got 'llm-awq'"),
    (CT, {"layer.weight_zero_point": None}, {}, r"'layer\.weight_zero_point', as symmetric is false"),
    (CT_BYTES, {}, {"config_groups": ASYMMETRIC_BYTES}, "as symmetric is false"),
    (CT, {}, {"config_groups": with_weights(CT, actorder="group")}, r"'layer\.weight_g_idx', as actorder is group"),
    (CT, {}, {"config_groups": with_weights(CT, sub_block_structure=[1, 8])}, "the setting 'sub_block_structure'"),
    (CT, {}, {"config_groups": with_weights(CT, type="codebook")}, "got 'codebook'"),
    (CT, {}, {"transform_config": {"config_groups": {"R1": {}}}}, "the setting 'transform_config'"),
    (mlx(), {}, {"layer": {"bits": 4, "group_size": 64, "signs": 1}}, "the setting 'signs'"),
    (mlx(), {"layer.global_scale": VECTOR}, {}, r"'layer\.global_scale': it could be scales"),
    (
        mlx(bits=8, size=32),
        {},
        {"bits": 4, "group_size": 64, "layer": None, "model.layer": {"bits": 8, "group_size": 32}},
        r"the entry 'model\.layer' in config\.json must name a quantized layer",
    ),
    (nf4(), {STATE: np.frombuffer(b'{"shape": [70, 128], "order": 1}', np.uint8)}, {}, "the setting 'order'"),
]


@pytest.mark.parametrize(("model", "tensors", "settings", "message"), REFUSED, ids=[case[3] for case in REFUSED])
def test_a_variant_that_would_have_other_values_is_refused(tmp_path, model, tensors, settings, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, model, tensors, **settings)


def test_files_of_settings_must_agree_on_the_format(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    with pytest.raises(ValueError, match=r"format must be the same in quantize_config\.json and config\.json"):
        load(tmp_path, gptq())


CALIBRATION = {"damp_percent": 0.01, "true_sequential": True, "sym": True, "desc_act": False}
GPTQMODEL = {"lm_head": False, "pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:7.7.0"]}, "desc_act": False}
AS_WRITTEN = {
    "AutoGPTQ": (gptq, CALIBRATION | {"static_groups": False, "model_file_base_name": "a", "is_marlin_format": False}),
    "GPTQModel": (gptq, GPTQMODEL | {"method": "gptq", "format": "gptq", "dynamic": {"-:a": {}, "b": {"bits": 8}}}),
    "GPTQModel's AWQ": (awq, GPTQMODEL | {"method": "awq", "checkpoint_format": "gemm", "zero_point": False}),
    "AutoRound": (gptq, CALIBRATION | {"provider": "auto-round", "autoround_version": "0.16.1", "iters": 1000}),
    "transformers' GPTQ": (
        gptq,
        CALIBRATION
        | {"dataset": "c4", "batch_size": 1, "use_cuda_fp16": False, "exllama_config": {"version": 1}}
        | {"use_exllama": True, "cache_block_outputs": True, "act_group_aware": True, "model_seqlen": 2048},
    ),
    "transformers' AWQ": (awq, {"backend": "autoawq", "do_fuse": False, "modules_to_not_convert": ["gate"]}),
    "DeepSeek": (fp8, {"fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic"}),
    "Qwen": (fp8, {"weight_per_tensor": False, "act_per_tensor": False, "modules_to_not_convert": ["lm_head"]}),
    "FBGEMM": (fp8, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "bitsandbytes": (nf4, {"_load_in_4bit": True, "llm_int8_threshold": 6.0, "bnb_4bit_compute_dtype": "bfloat16"}),
    "compressed-tensors": (
        compressed_tensors,
        {"version": "0.21.0", "quantization_status": "compressed", "ignore": ["lm_head"], "sparsity_config": {}}
        | {"config_groups": with_weights(CT, actorder="static", observer="mse", dynamic=False, zp_dtype="torch.int8")},
    ),
    "mlx-lm": (mlx, {"mode": "affine", "lm_head": False, "model.embed_tokens": True, "mtp.0.fc": {"bits": 6}}),
}


@pytest.mark.parametrize("maker", AS_WRITTEN)
def test_the_harmless_settings_of_each_maker(tmp_path, maker):
    make, settings = AS_WRITTEN[maker]
    assert_values(load(tmp_path, model := make(), **settings), model[2])


@pytest.mark.parametrize(("size", "settings"), [(32, {"static_groups": True}), (-1, {})])
def test_act_order_needs_no_g_idx_if_it_scatters_no_groups(tmp_path, size, settings):
    assert_values(load(tmp_path, model := gptq(size=size), {"layer.g_idx": None}, desc_act=True, **settings), model[2])


def test_fp8_scales_that_divide(tmp_path):
    tensors, _, values = model = fp8()
    inverse = {"layer.weight_scale_inv": 1 / tensors["layer.weight_scale_inv"]}
    loaded = load(tmp_path, model, inverse, weight_scale_semantics="inverse", weight_scale_method="block")
    assert_values(loaded, values, rtol=2**-22)  # the scale is inverted twice


def test_deepseek_v4s_scales_and_experts(tmp_path):
    tensors, _, values = model = fp8(exponents=True)
    scale = {"layer.weight_scale_inv": None, "layer.scale": tensors["layer.weight_scale_inv"]}
    assert_values(load(tmp_path, model, scale), values)
    codes, powers = np.arange(128).reshape(2, 64) % 13 + 3, np.array([[126, 127], [128, 120]], np.uint8)
    expert = scale | {"layer.weight": pretrained.words(codes, 4).view(np.int8), "layer.scale": powers}
    assert_values(load(tmp_path, model, expert), E2M1[codes] * 2.0 ** (powers.repeat(32, 1) - 127.0))


def test_bitsandbytes_parameters_of_any_name_and_rank(tmp_path):
    tensors, config, values = nf4(6, 96)
    tensors[STATE] = np.frombuffer(b'{"shape": [2, 3, 96], "blocksize": 64, "quant_type": "nf4"}', np.uint8)
    renamed = {name.replace("layer.weight", "experts.up"): x for name, x in tensors.items()}
    assert_values(load(tmp_path, (renamed, config, values)), values.reshape(2, 3, 96), "experts.up")


@pytest.mark.parametrize("index", ["of missing shards", "of old shards", "of other tensors", "damaged"])
def test_model_safetensors_goes_before_an_index(tmp_path, index):
    write_folder(tmp_path, {"a": 0 * VECTOR, "b": VECTOR}, shards=2)
    write_folder(tmp_path, {"a": VECTOR})
    if index == "of missing shards":
        (tmp_path / "model-00001-of-00002.safetensors").unlink()
    elif index != "of old shards":
        text = "{" if index == "damaged" else json.dumps({"weight_map": {"c": "model.safetensors"}})
        (tmp_path / "model.safetensors.index.json").write_text(text)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert {name: x.tolist() for name, x in jdnn.load_pretrained(path).items()} == {"a": VECTOR.tolist()}


def test_an_index_may_count_model_safetensors_among_its_shards(tmp_path):
    write_folder(tmp_path, {"b": VECTOR}).joinpath("model.safetensors").rename(tmp_path / "head.safetensors")
    places = {"a": "model.safetensors", "b": "head.safetensors"}
    (write_folder(tmp_path, {"a": VECTOR}) / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places})
    )
    assert jdnn.load_pretrained(tmp_path).keys() == {"a", "b"}


@pytest.mark.parametrize("is_there", [True, False])
def test_an_index_must_name_every_shard(tmp_path, is_there):
    index = write_folder(tmp_path, {"a": VECTOR, "b": VECTOR}, shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors"}}))
    if not is_there:
        (tmp_path / "model-00002-of-00002.safetensors").unlink()
    for path in (tmp_path, index, tmp_path / "model-00001-of-00002.safetensors"):
        with pytest.raises(ValueError, match=r"must name every shard, got no tensor in model-00002-of-00002"):
            jdnn.load_pretrained(path)


def load_gguf(folder, tensors=(), metadata=lambda writer: None):
    pretrained.write_gguf(
        folder / "a.gguf", {"blk.0.ffn_down_exps.weight": ("Q4_0", (2, 32)), **dict(tensors)}, metadata
    )
    return jdnn.load_pretrained(folder)


def key(name, value):
    return lambda writer: getattr(writer, "add_string" if isinstance(value, str) else "add_uint32")(name, value)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"blk.0.ffn_down_exps.scale": VECTOR}, None, r"'blk\.0\.ffn_down_exps\.scale': it could be scales"),
        ({"blk.0.ffn_down_exps.signs": VECTOR}, None, r"'blk\.0\.ffn_down_exps\.signs': it could change"),
        ({"a.weight": MATRIX, "a.scale": VECTOR}, None, r"'a\.scale': it could be scales"),
        ({"a.weight": MATRIX.astype(np.int8)}, None, r"'a\.weight': it could be codes"),
        ({}, ("prism.hadamard.transform", "walsh"), r"the setting 'prism\.hadamard\.transform'"),
        ({}, ("fork.weight_shift", 3), r"the setting 'fork\.weight_shift'"),
        ({}, ("general.quantization_version", 3), "quantization_version must be 2, got 3"),
    ],
)
def test_gguf_refuses_by_name_too(tmp_path, tensors, metadata, message):
    with pytest.raises(ValueError, match=rf"a\.gguf: .*{message}"):
        load_gguf(tmp_path, tensors, *([key(*metadata)] if metadata else []))


def test_gguf_keeps_notes_hyperparameters_and_the_routers_of_gemma_4(tmp_path):
    def metadata(writer):
        writer.add_string("general.architecture", "gemma4")
        writer.add_string("uploader.quantize_version", "2")
        writer.add_uint32("gemma4.expert_weights_scale", 2)
        writer.add_uint32("quantize.imatrix.chunks_count", 7)
        writer.add_quantization_version(2)

    tensors = {f"blk.0.ffn_down_exps.{leaf}": VECTOR for leaf in ("scale", "bias", "input_scale")}
    tensors |= {"blk.0.layer_output_scale.weight": VECTOR, "table": MATRIX.astype(np.int32)}
    assert load_gguf(tmp_path, tensors, metadata).keys() == {"blk.0.ffn_down_exps.weight", *tensors}
