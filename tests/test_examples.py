"""The examples: the digits model against plain JAX, and the decoder against NumPy and `transformers`."""

import functools
import json
import math
import re

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import jdnn
from examples import (
    accelerated,
    checkpoint,
    data_parallel,
    digits,
    digits_int8,
    encoder,
    generate,
    llama,
    lora,
    pretrained,
)
from tests.support.pretrained import gptq, write_folder


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def trained():
    training, held_out = digits.load_data()
    with jax.default_matmul_precision("highest"):
        params, losses = digits.train(digits.model, digits.blocked(digits.initial_params()), *training, steps=200)
    return params, np.asarray(losses), training, held_out


def test_digits_pass_95_percent_and_stay_blocked(trained):
    params, _, _, held_out = trained
    assert digits.accuracy(digits.model, params, *held_out) > 0.95
    assert [w.layout for w, _ in params] == [jdnn.Layout.parse(tag) for tag in digits.LAYOUTS]


def test_digits_follow_the_loss_curve_of_plain_jax(trained):
    _, losses, training, _ = trained
    expected = np.asarray(digits.train(digits.plain_model, digits.initial_params(), *training, steps=200)[1])
    np.testing.assert_allclose(losses[:10], expected[:10], rtol=1e-4)
    # Later a ReLU near zero may switch on in one run only, and Adam magnifies that.
    np.testing.assert_allclose(losses, expected, atol=0.01)


def test_int8_digits_chain_integers_and_keep_their_accuracy(trained):
    params, _, training, held_out = trained
    layers = digits_int8.quantize_model(params, training[0])
    accuracy = digits.accuracy(digits_int8.int8_model, layers, *held_out)
    assert accuracy > digits.accuracy(digits.model, params, *held_out) - 0.01
    results = jax.make_jaxpr(digits_int8.int8_model)(layers, held_out[0]).eqns
    batched = [v.aval for eqn in results for v in eqn.outvars if v.aval.shape in ((360, 256), (360, 120))]
    assert batched and all(aval.dtype == np.uint8 for aval in batched)


CONFIG = {
    "model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": True, "hidden_size": 64,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 500,
}  # fmt: skip
TOKENS = np.random.default_rng(1).integers(0, 90, 12).astype(np.int32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny random checkpoint."""
    path, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    layer = {
        "input_layernorm": (64,), "post_attention_layernorm": (64,), "self_attn.q_proj": (64, 64),
        "self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64), "self_attn.o_proj": (64, 64),
        "mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96),
    }  # fmt: skip
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (90, 64), "norm": (64,)}
    arrays = {f"model.{name}.weight": rng.normal(len(shape) == 1, 0.12, shape) for name, shape in shapes.items()}
    save_file({name: array.astype(np.float32) for name, array in arrays.items()}, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(CONFIG))
    words = list(dict.fromkeys(checkpoint.TEXT.read_text().split()))[:90]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def numpy_logits(folder, tokens):
    arrays = {name[6:-7]: array.astype(np.float64) for name, array in load_file(folder / "model.safetensors").items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] / CONFIG["rope_theta"] ** (np.arange(8) / 8))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * arrays[name]

    x = arrays["embed_tokens"][tokens]
    for layer in ("layers.0.", "layers.1."):
        h = norm(x, layer + "input_layernorm")
        q, k, v = ((h @ arrays[f"{layer}self_attn.{name}_proj"].T).reshape(len(x), -1, 16) for name in "qkv")
        q, k = ((t[..., :8] + 1j * t[..., 8:]) * turns for t in (q, k))
        weights = np.tril(np.exp(np.einsum("thd,shd->hts", q, k.repeat(2, 1).conj()).real / 4))
        mixed = np.einsum("hts,shd->thd", weights / weights.sum(2, keepdims=True), v.repeat(2, 1))
        x = x + mixed.reshape(len(x), -1) @ arrays[layer + "self_attn.o_proj"].T
        h = norm(x, layer + "post_attention_layernorm")
        gate, up = (h @ arrays[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ arrays[layer + "mlp.down_proj"].T
    return norm(x, "norm") @ arrays["embed_tokens"].T


def quantized_gguf(folder, tmp_path):
    """The checkpoint as llama.cpp would store it, with types that differ by layer; and a folder of its values."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer, arrays = gguf.GGUFWriter(tmp_path / "a.gguf", "llama"), load_file(folder / "model.safetensors")
    for name, array in arrays.items():
        kind = "F32" if array.ndim == 1 else "Q8_0" if "1.self_attn.v" in name or "embed" in name else "Q5_1"
        blocks = gguf.quantize(array, kind := gguf.GGMLQuantizationType[kind])
        arrays[name] = gguf.dequantize(blocks, kind)
        if "q_proj" in name or "k_proj" in name:
            blocks = blocks.reshape(-1, 2, 8, blocks.shape[1]).swapaxes(1, 2).reshape(blocks.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), blocks, raw_dtype=kind)
    writer.add_block_count(2), writer.add_embedding_length(64), writer.add_head_count(4), writer.add_head_count_kv(2)
    writer.add_rope_freq_base(500), writer.add_layer_norm_rms_eps(1e-5)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    (values := tmp_path / "values").mkdir()
    save_file(arrays, values / "model.safetensors")
    return tmp_path / "a.gguf", values


@pytest.mark.slow
def test_a_gguf_file_gives_the_logits_of_its_dequantized_model(folder, tmp_path, capsys):
    path, values = quantized_gguf(folder, tmp_path)
    (model,) = pretrained.load(path, [])[1].values()
    got, expected = jax.jit(llama.logits, static_argnums=0)(*model, TOKENS), numpy_logits(values, TOKENS)
    assert np.linalg.norm(np.asarray(got) - expected) < 1e-5 * np.linalg.norm(expected)
    options = "--activations int8 --tokens 3 --prefill 8 --perplexity 8 --rounds 1"
    generate.main(["--model", str(tmp_path), *options.split()])
    assert re.search(r"jdnn as quantized .*\njdnn by int8 ", capsys.readouterr().out)


@pytest.mark.slow
def test_a_quantized_folder_gives_the_logits_of_its_dequantized_model(folder, tmp_path):
    arrays, tensors = load_file(folder / "model.safetensors"), {}
    for name, array in arrays.items():
        if "_proj" in name:
            own, config, values = gptq(*array.shape, act_order=True)
            own["layer.scales"] /= 8
            tensors |= {key.replace("layer", name.removesuffix(".weight")): x for key, x in own.items()}
            arrays[name] = values / 8
        else:
            tensors[name] = array
    path = write_folder(tmp_path / "gptq", tensors, CONFIG | config, shards=2)
    (path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    assert pretrained.is_for(path) and not pretrained.is_for(folder)
    (model,) = pretrained.load(path, [])[1].values()
    got = jax.jit(llama.logits, static_argnums=0)(*model, TOKENS)
    expected = numpy_logits(write_folder(tmp_path / "values", arrays), TOKENS)
    assert np.linalg.norm(np.asarray(got) - expected) < 1e-5 * np.linalg.norm(expected)


def converted(folder, name):
    config, weights, _ = checkpoint.load(folder)
    if name in checkpoint.FORMATS:
        return llama.Packed(config), checkpoint.packed(weights, name)
    return llama.Plain(config, name), checkpoint.plain(weights, name)


@pytest.mark.parametrize(
    ("name", "error"),
    [("f32", 1e-5), *(pytest.param(*case, marks=pytest.mark.slow) for case in (("bf16", 0.02), ("int8", 0.04)))],
)
def test_logits_match_numpy(folder, name, error):
    got, expected = (
        jax.jit(llama.logits, static_argnums=0)(*converted(folder, name), TOKENS),
        numpy_logits(folder, TOKENS),
    )
    assert np.linalg.norm(np.asarray(got) - expected) < error * np.linalg.norm(expected)


@pytest.mark.slow
def test_calibration_keeps_the_format_and_brings_the_logits_nearer(folder):
    config, weights, tokenizer = checkpoint.load(folder)
    plain, tuned = (checkpoint.calibrated(config, weights, tokenizer, count) for count in (0, 1024))
    assert jax.tree.structure(tuned) == jax.tree.structure(plain)
    tokens = checkpoint.calibration_batches(tokenizer, 2048)[1][0]
    logits, expected = jax.jit(functools.partial(llama.logits, llama.Packed(config))), numpy_logits(folder, tokens)
    assert np.linalg.norm(logits(tuned, tokens) - expected) < 0.7 * np.linalg.norm(logits(plain, tokens) - expected)


@pytest.mark.parametrize("name", ["f32", pytest.param("sum", marks=pytest.mark.slow)])
def test_decoding_from_the_cache_after_a_padded_prompt_is_greedy(folder, name):
    model, params = converted(folder, name)
    first, cache = llama.prefill(model, params, TOKENS, 5, 22)
    tokens = [*TOKENS[:5], *first.tolist(), *llama.decode(model, params, first, cache, 5, 10).tolist()]
    assert tokens[5:] == numpy_logits(folder, tokens[:-1]).argmax(1)[4:].tolist()


@pytest.mark.slow
def test_lora_gradients_on_int4_match_plain_jax_on_the_dequantized_weights(folder):
    config, weights, _ = checkpoint.load(folder)
    params = checkpoint.packed(weights, "int4")

    @jax.jit
    def dequantized(params):
        layers = [{name: jdnn.dequantize(w[i]) for name, w in params["layers"].items()} for i in range(config.layers)]
        return params | {"table": jdnn.dequantize(params["table"]), "layers": layers}

    adapters = {
        name: (down, np.full(up.shape, 0.01, "f")) for name, (down, up) in lora.initial_adapters(weights, 2).items()
    }
    gradient = jax.jit(jax.grad(llama.loss, argnums=3), static_argnums=0)
    got = gradient(llama.Packed(config), params, TOKENS, adapters)
    expected = gradient(llama.Plain(config, "dot"), dequantized(params), TOKENS, adapters)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-3), got, expected)


def test_generate_reports_the_perplexity(folder, capsys):
    generate.main(f"--model {folder} --weights f32 --plain --tokens 10 --prefill 12 --perplexity 12 --rounds 1".split())
    tokens = checkpoint.text_tokens(checkpoint.load(folder)[2], 12)
    scores = np.exp(numpy_logits(folder, tokens[:-1]))
    expected = np.exp(-np.log(scores[np.arange(11), tokens[1:]] / scores.sum(1)).mean())
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, abs=0.02)


def test_narrowing_reaches_every_product_of_the_weights(folder):
    config, weights, _ = checkpoint.load(folder)
    params = jax.eval_shape(lambda: checkpoint.narrowing(checkpoint.packed(weights, "int8"), "int8"))
    decisions = jdnn.explain(functools.partial(llama.logits, llama.Packed(config)), params, TOKENS)
    assert [" as int8 x " in decision.problem for decision in decisions if decision.operation == "matmul"] == [True] * 5


@pytest.mark.slow
def test_generate_reports_narrowed_activations_beside_the_others(folder, capsys):
    options = f"--model {folder} --plain --tokens 2 --prefill 12 --perplexity 12 --rounds 1 --activations int8"
    generate.main(f"{options} --weights bf16 int8".split())
    rows = {line[:22].strip(): float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-3:]}
    assert list(rows) == ["jdnn bf16", "jdnn int8", "jdnn int8 by int8"]
    assert rows["jdnn int8"] != rows["jdnn int8 by int8"] == pytest.approx(rows["jdnn int8"], rel=0.02)
    with pytest.raises(SystemExit):
        generate.main(f"{options} --weights f32".split())
    assert "needs --weights with one of int8, int4" in capsys.readouterr().err


def test_the_accelerated_llama_writes_the_same_tokens(folder, capsys):
    accelerated.main(f"--model {folder} --weights int4 --tokens 4 --prefill 6 --rounds 1".split())
    assert capsys.readouterr().out.endswith("the same tokens\n")


@pytest.mark.slow
def test_lora_lowers_the_held_out_perplexity(folder, capsys):
    lora.main(f"--model {folder} --steps 30 --length 32 --plain dot --calibration 64".split())
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before)


def test_another_architecture_or_a_missing_file_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"tie_word_embeddings": False}))
    with pytest.raises(ValueError, match=r"lacks model\.safetensors, tokenizer\.json"):
        checkpoint.load(tmp_path)
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match="tie_word_embeddings = True, got False"):
        checkpoint.load(tmp_path)


@pytest.mark.slow
def test_smollm_logits_match_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config, weights, tokenizer = checkpoint.load(checkpoint.MODEL)
    tokens = checkpoint.text_tokens(tokenizer, 48)
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.locate(checkpoint.MODEL), dtype="float32")
    with torch.no_grad():
        expected = reference(torch.from_numpy(tokens)[None].long()).logits[0].numpy()
    got = jax.jit(llama.logits, static_argnums=0)(llama.Packed(config), checkpoint.packed(weights, "f32"), tokens)
    np.testing.assert_allclose(got, expected, atol=1e-3)


@pytest.mark.slow
def test_smollm_keeps_its_perplexity_when_quantized():
    config, weights, tokenizer = checkpoint.load(checkpoint.MODEL)
    tokens = checkpoint.text_tokens(tokenizer, 1024)
    f32, int8, int4 = (
        math.exp(llama.loss(llama.Packed(config), params, tokens))
        for params in (
            checkpoint.packed(weights, "f32"),
            checkpoint.packed(weights, "int8"),
            checkpoint.calibrated(config, weights, tokenizer),
        )
    )
    print(f"perplexity: f32 {f32:.3f}, int8 {int8:.3f}, int4 {int4:.3f}")
    assert int8 == pytest.approx(f32, rel=0.01)
    assert int4 == pytest.approx(f32, rel=0.06)


@pytest.mark.thorough
def test_the_encoder_keeps_its_values(capsys):
    encoder.main(["--texts=1", "--layers=1", "--heads=1", "--rounds=1"])
    rows = re.findall(r"^(plain JAX|jdnn \w+|\w+\.jit) .*x +(\S+) +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    errors = {name: float(error) for name, _, error in rows}
    assert errors["plain JAX"] == 0 and errors["jdnn float32"] < 1e-5 < errors["jdnn int8"] < 0.05
    assert errors["jax.jit"] == 0 and errors["jdnn.jit"] < 1e-5


def test_two_processes_train_as_one():
    (alone, _, _), (losses, kernels, gathers) = data_parallel.main(["--steps=5"]).values()
    np.testing.assert_allclose(losses, alone, rtol=1e-5)
    assert losses[-1] < losses[0] and kernels >= 5 and not gathers
