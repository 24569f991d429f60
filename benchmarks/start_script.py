"""One new process for `benchmarks.start`. Its arguments are "jdnn" or "jax", and a task. It prints JSON.

jdnn is imported while the clock runs, and never for plain JAX.
"""

import importlib
import json
import sys
import time

import jax
import numpy as np

LAYERS, WIDTH, HEADS, VOCABULARY, PROMPT, NEW_TOKENS = 30, 256, 4, 2048, 32, 8


def wrapper(library):
    if library == "jax":
        return jax.jit
    import jdnn

    return jdnn.jit


def language_model(name):
    import transformers

    if name == "Llama":
        sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "max_position_embeddings": 128}
        config = transformers.LlamaConfig(VOCABULARY, num_hidden_layers=LAYERS, num_attention_heads=HEADS, **sizes)
        return transformers.FlaxLlamaForCausalLM(config, _do_init=False)
    return transformers.FlaxGPT2LMHeadModel(
        transformers.GPT2Config(VOCABULARY, 128, WIDTH, LAYERS, HEADS), _do_init=False
    )


def generation(name):
    """`generate` of one of `transformers`' Flax models, and its arguments. The weights are random."""
    model, rng = language_model(name), np.random.default_rng(0)

    def drawn(like):
        values = rng.standard_normal(like.shape, np.float32)
        return 1 + values / 8 if like.ndim == 1 else values * like.shape[0] ** -0.5

    def generate(params, tokens):
        options = {"max_new_tokens": NEW_TOKENS, "pad_token_id": 0, "eos_token_id": 1}
        return model.generate(tokens, params=params, do_sample=False, **options).sequences

    arguments = jax.tree.map(drawn, model.params_shape_tree), rng.integers(2, VOCABULARY, (1, PROMPT), np.int32)
    return generate, jax.block_until_ready(jax.device_put(arguments))


def first_result(library, name):
    """The seconds of all that differs: importing jdnn, tracing, lowering, loading the executable and running it."""
    generate, arguments = generation(name)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
    start = time.perf_counter()
    tokens = np.asarray(wrapper(library)(generate)(*arguments))
    return {"seconds": time.perf_counter() - start, "tokens": tokens.tolist(), "misses": events.count("cache_misses")}


def importing(library):
    start = time.perf_counter()
    importlib.import_module(library)
    return {"seconds": time.perf_counter() - start}


if __name__ == "__main__":
    library, task = sys.argv[1:]
    result = importing(library) if task == "import" else first_result(library, task)
    print(json.dumps(result | {"ended": time.time()}))
