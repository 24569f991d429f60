"""llama.cpp, through the bindings of llama-cpp-python, which build it for the host."""

from __future__ import annotations

import ctypes
import logging
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks import machine
from benchmarks.timing import Runner
from jdnn.kernels.llvm.runtime import host

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
BUILD = llama_cpp.llama_print_system_info().decode().strip(" |")
_FLAGS = {"avx2": "AVX2", "avx512f": "AVX512", "avx512vnni": "AVX512_VNNI", "dotprod": "DOTPROD"}
_FEATURES = host.current().features if host.current() else ()
if lacking := [flag for name, flag in _FLAGS.items() if name in _FEATURES and f"{flag} = 1" not in BUILD]:
    raise ImportError(f"this llama.cpp lacks {', '.join(lacking)}: build it with CMAKE_ARGS=-DGGML_NATIVE=ON")


def _tensors(config, weights):
    """The weights by llama.cpp's names, each matrix as (out, in)."""

    def interleaved(matrix):
        """llama.cpp rotates neighbouring channels of a head together, and the checkpoint's model its two halves."""
        return matrix.reshape(-1, 2, config.head_size // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)

    yield from {"token_embd": weights["table"], "output_norm": weights["norm"]}.items()
    for i, layer in enumerate(weights["layers"]):
        q, k, v = np.split(layer["qkv"], np.cumsum([config.heads, config.kv_heads]) * config.head_size)
        gate, up = np.split(layer["gate_up"], 2)
        named = {
            "attn_norm": layer["attention_norm"], "attn_q": interleaved(q), "attn_k": interleaved(k), "attn_v": v,
            "attn_output": layer["out"], "ffn_norm": layer["mlp_norm"], "ffn_gate": gate, "ffn_up": up,
            "ffn_down": layer["down"],
        }  # fmt: skip
        yield from ((f"blk.{i}.{name}", array) for name, array in named.items())


def _write_floats(path, config, weights, context):
    """A GGUF file in float16. It has no tokenizer, as the benchmark gives and takes token numbers."""
    writer, (vocabulary, width) = gguf.GGUFWriter(path, "llama"), weights["table"].shape
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(weights["layers"][0]["down"].shape[1])
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.epsilon)
    for name, array in _tensors(config, weights):
        writer.add_tensor(f"{name}.weight", array.astype(np.float16) if array.ndim == 2 else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(w, path):
    """Writes the model in its `quantization`, by llama.cpp's own quantizer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        floats, quantized = Path(folder, "f16.gguf"), Path(folder, "quantized.gguf")
        _write_floats(floats, *w.checkpoint[:2], context=8192)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{w.quantization}")
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(quantized), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantize {w.source}")
        quantized.replace(path)


def _loaded(w, flash_attention):
    if not Path(w.gguf).exists():
        convert(w, Path(w.gguf))
    threads = {"n_threads": machine.THREADS, "n_threads_batch": machine.THREADS}
    return llama_cpp.Llama(w.gguf, n_ctx=w.prompt + w.decoded, flash_attn=flash_attention, verbose=False, **threads)


def language_model(w):
    def build(flash_attention):
        model = w.shared(("llama.cpp", flash_attention), lambda: _loaded(w, flash_attention))

        def after(tokens, start):
            """The likeliest token after these, which lie from `start` on."""
            model.n_tokens = start
            model.eval(tokens)
            return (
                np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).argmax().item()
            )

        def decode():
            tokens = [first]
            for position in range(w.prompt, w.prompt + w.decoded):
                tokens.append(after(tokens[-1:], position))
            return tokens

        prompt, details = w.tokens.tolist(), {"implementation": BUILD}
        if w.phase == "prefill":
            return Runner(lambda: [after(prompt, 0)], repeats=w.prompt, details=details)
        first = after(prompt, 0)
        return Runner(decode, repeats=w.decoded, details=details)

    return {"": lambda: build(False), "flash": lambda: build(True)}
