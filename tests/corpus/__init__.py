"""Small real architectures, each written as its field writes it and without regard to jdnn.

``apply, params, inputs = build(name)`` gives one, to be called as ``apply(params, *inputs)``. The leaves of `params`
are random float arrays, and those of `inputs` are arrays too. To add an architecture, write a function that returns a
`Model` in its framework's file, and list it below.
"""

import functools
import importlib
import os
import tempfile

_FRAMEWORKS = {
    "flax.linen": "gpt t5 vit swin resnet unet vae bfloat16_stack ppo",
    "flax.nnx": "llama switch_moe dit convnext lora clip conformer dlrm",
    "equinox": "bert mamba gru_seq2seq fno neural_ode siren_pinn realnvp wgan_gp",
    "haiku": "lstm vqvae perceiver evoformer wavenet gat egnn",
    "keras": "mobilenet mixer text_classifier pointnet video_autoencoder",
    "jax": "textbook_attention alibi linear_attention left_padded_generation dropless_moe rwkv gcn nerf "
    "deep_equilibrium kalman_filter gaussian_process",
}
FRAMEWORK = {name: framework for framework, names in _FRAMEWORKS.items() for name in names.split()}
NAMES = tuple(FRAMEWORK)
IN_BFLOAT16 = {"bfloat16_stack"}
FORWARD_ONLY = {"left_padded_generation"}
"""JAX cannot differentiate these in reverse mode."""


@functools.cache
def _keras_home():
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def import_framework(name):
    """Imports the framework of this architecture, or raises `ImportError`."""
    if FRAMEWORK[name] == "keras":  # its import picks the back end, and writes a file of settings
        os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=_keras_home().name)
    importlib.import_module(FRAMEWORK[name])


def build(name):
    """The `Model` of this name. Its weights and inputs are the same at each call."""
    import_framework(name)
    module = importlib.import_module(f"{__name__}.{FRAMEWORK[name].removeprefix('flax.')}_models")
    return getattr(module, name)()
