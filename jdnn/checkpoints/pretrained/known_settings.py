"""The settings that each method's makers write. Any other could change the values, and is refused.

A key is here if a reader in `methods` follows it, or if the values do not depend on it: it tells how the codes were
chosen, which layers were left alone, how activations or kernels are to run, or what the tensors' types and shapes show.
"""

from __future__ import annotations

from collections.abc import Collection

from jdnn.checkpoints.pretrained.settings import Settings


def _keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON = _keys("""
    quant_method modules_to_not_convert modules_to_convert ignored_layers ignore packed_modules_mapping dequantize
    kv_cache_scheme kv_cache_quant_algo provider
""")
_TRANSFORMERS = _keys("""
    tokenizer dataset backend batch_size pad_token_id model_seqlen max_input_length cache_block_outputs use_cuda_fp16
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize use_exllama disable_exllama
    disable_exllamav2 exllama_config do_fuse fuse_max_seq_len modules_to_fuse
""")
_GPTQMODEL = _keys("method format bits group_size desc_act sym dynamic lm_head pack_dtype meta activation")
_GPTQ_SEARCH = _keys("""
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse gptaq foem v2 v2_alpha hessian
    fallback failsafe model_name_or_path model_file_base_name
""")
_AUTO_ROUND = _keys("""
    autoround_version amp iters lr minmax_lr nsamples n_samples seqlen train_bs gradient_accumulate_steps data_type
    scale_dtype enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input low_gpu_mem_usage
    quant_block_list to_quant_block_names act_bits act_data_type act_group_size act_sym act_dynamic static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity
""")
_INTEGERS = _TRANSFORMERS | _GPTQMODEL | _GPTQ_SEARCH | _AUTO_ROUND
_FP8 = _keys("""
    weight_block_size weight_scale_semantics weight_scale_method weight_per_tensor fmt scale_fmt expert_dtype
    store_dtype activation_scheme activation_scale_ub act_per_tensor block_name_to_quantize
""")
_BITSANDBYTES = _keys("""
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant
    bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_threshold llm_int8_skip_modules llm_int8_has_fp16_weight
    llm_int8_enable_fp32_cpu_offload block_size compress_statistics
""")
_COMPRESSED_TENSORS = _keys("""
    config_groups format version quantization_status global_compression_ratio sparsity_config moe_sparsity_config
    run_compressed use_optimized_inference attention_input_activations
""")
_CONFIG_GROUP = _keys("targets format weights input_activations output_activations")
_GROUP_WEIGHTS = _keys("""
    num_bits type symmetric strategy group_size block_structure actorder dynamic scale_dtype zp_dtype observer
    observer_kwargs
""")
_MLX = _keys("bits group_size mode")
QUANT_STATE = _keys("quant_type shape dtype blocksize nested_blocksize nested_dtype nested_offset")
"""What bitsandbytes stores with each matrix."""

_OF_METHOD = {
    "gptq": _INTEGERS | {"is_marlin_format"},
    "awq": _INTEGERS | {"version", "zero_point"},
    "fp8": _FP8 | _GPTQMODEL | _AUTO_ROUND,
    "bitsandbytes": _BITSANDBYTES | _GPTQMODEL,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "mxfp4": frozenset(),
    "mlx": _MLX,
}


def check(settings: Settings, method: str, tensors: Collection[str]) -> None:
    """Raises for the first setting that is not known for `method`, at any depth that a reader looks at."""
    known = _COMMON | _OF_METHOD[method]
    if method == "mlx":
        known |= _mlx_layers(settings, tensors)
        _refuse_stray_entries(settings, tensors)
    for variant in settings.variants:
        variant.refuse_all_but(known)
        variant.choice("method", tuple(_OF_METHOD), method)
    if method == "compressed-tensors":
        settings.within("sparsity_config").choice("format", ("dense",), "dense")
        for group in settings.entries("config_groups"):
            group.refuse_all_but(_CONFIG_GROUP)
            group.within("weights").refuse_all_but(_GROUP_WEIGHTS)


def _mlx_layers(settings: Settings, tensors: Collection[str]) -> set[str]:
    """The keys that are paths of layers. Each has its own settings, or says whether the common ones apply."""
    modules = {part for name in tensors for part in name.lower().split(".")}
    for key in settings.values:
        settings.within(key).refuse_all_but(_MLX)
    return {
        key
        for key, value in settings.values.items()
        if isinstance(value, dict) or value is False or (value is True and ("." in key or key in modules))
    }


def _refuse_stray_entries(settings: Settings, tensors: Collection[str]) -> None:
    """MLX's 8 bits in groups of 32 have the shapes of 4 bits in groups of 64, so only an entry tells them apart."""
    layers = {name.lower().removesuffix(".scales") for name in tensors if name.endswith(".scales")}
    entries = {key: entry for key in settings.values if (entry := settings.within(key)).values}
    bits, size = settings.get("bits", int, 4), settings.get("group_size", int, 64)
    for key in sorted(entries.keys() - layers) if layers - entries.keys() else ():
        own_bits, own_size = entries[key].get("bits", int, bits), entries[key].get("group_size", int, size)
        if own_bits != bits and own_bits * own_size == bits * size:
            raise ValueError(
                f"the entry {key!r:.200} in {settings.file} must name a quantized layer, got none of that name: "
                f"its {own_bits} bits could be meant for a layer that would be read as {bits} bits"
            )
