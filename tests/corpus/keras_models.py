"""Architectures in Keras 3. `corpus.build` sets its back end before this file is imported."""

import keras
from keras import layers, ops

from tests.corpus.model import Model, draw, normal, padded


def _model(inputs, outputs, x, training=False):
    """The parameters are the trainable variables. The others are an input, and their new values a result."""
    model = keras.Model(inputs, outputs)

    def drawn(variables):
        return [draw({f"{i}/{v.name}": v.value}).popitem()[1] if "float" in v.dtype else v.value for i, v in variables]

    def apply(params, state, x):
        return model.stateless_call(params, state, x, training=training)

    params, state = drawn(enumerate(model.trainable_variables)), drawn(enumerate(model.non_trainable_variables))
    return Model(apply, params, (state, x))


def mobilenet():
    """Version 3's inverted residual with squeeze and excitation, in inference mode."""
    inputs = keras.Input((16, 16, 3))
    x = layers.Conv2D(16, 3, strides=2, padding="same", use_bias=False)(layers.Rescaling(0.5, offset=-0.1)(inputs))
    shortcut = layers.Activation("hard_swish")(layers.BatchNormalization()(x))
    x = layers.ReLU(max_value=6)(layers.BatchNormalization()(layers.Conv2D(64, 1, use_bias=False)(shortcut)))
    x = layers.DepthwiseConv2D(5, padding="same", use_bias=False)(x)
    x = layers.Activation("hard_swish")(layers.BatchNormalization()(x))
    squeezed = layers.Conv2D(16, 1, activation="relu")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = layers.Multiply()([x, layers.Conv2D(64, 1, activation="hard_sigmoid")(squeezed)])
    x = layers.Add()([shortcut, layers.BatchNormalization()(layers.Conv2D(16, 1, use_bias=False)(x))])
    return _model(inputs, x, normal(4, 16, 16, 3))


def mixer():
    """An MLP-Mixer with as many patches as channels."""
    inputs = keras.Input((16, 16, 4))
    x = layers.Dense(64)(layers.Reshape((64, 16))(ops.image.extract_patches(inputs, 2)))
    y = layers.Permute((2, 1))(layers.LayerNormalization()(x))
    x = x + layers.Permute((2, 1))(layers.Dense(64)(layers.Dense(64, activation="gelu")(y)))
    x = x + layers.Dense(64)(layers.Dense(64, activation="gelu")(layers.LayerNormalization()(x)))
    return _model(
        inputs, layers.Dense(64, activation="softmax")(layers.GlobalAveragePooling1D()(x)), normal(2, 16, 16, 4)
    )


def text_classifier():
    """A bidirectional GRU, attention with dropout, and a mean over the tokens that are no padding."""
    inputs = keras.Input((16,), dtype="int32")
    mask = ops.not_equal(inputs, 0)
    recurrent = layers.GRU(16, return_sequences=True, recurrent_initializer="glorot_uniform")
    x = layers.Bidirectional(recurrent)(layers.Embedding(96, 32)(inputs))
    x = x + layers.MultiHeadAttention(num_heads=2, key_dim=16, dropout=0.1, seed=0)(x, x, value_mask=mask)
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x), mask=mask)
    outputs = layers.Dense(1, activation="sigmoid")(x)
    return _model(inputs, outputs, padded(96, [16, 9, 12, 3, 16, 5, 8, 14], 16), training=True)


def pointnet():
    """A learned transform of the points, shared layers and a maximum over all points, in training mode."""

    def shared(x):
        return layers.Activation("relu")(layers.BatchNormalization(momentum=0.9)(layers.Conv1D(32, 1)(x)))

    inputs = keras.Input((64, 3))
    transform = layers.Reshape((3, 3))(layers.Dense(9)(layers.GlobalMaxPooling1D()(shared(inputs))))
    local = shared(layers.Dot(axes=(2, 1))([inputs, transform]))
    overall = layers.RepeatVector(64)(layers.GlobalMaxPooling1D()(local))
    outputs = layers.Conv1D(32, 1, activation="softmax")(layers.Concatenate()([local, overall]))
    return _model(inputs, outputs, normal(4, 64, 3), training=True)


def video_autoencoder():
    """Convolutions, pooling and a transposed convolution in three dimensions."""
    inputs = keras.Input((4, 8, 8, 3))
    x = layers.MaxPooling3D((1, 2, 2))(layers.Conv3D(16, 3, padding="same", activation="selu")(inputs))
    x = layers.TimeDistributed(layers.SeparableConv2D(16, 3, padding="same", depth_multiplier=2))(x)
    x = layers.LeakyReLU(0.2)(layers.GroupNormalization(groups=4)(x))
    outputs = layers.Conv3DTranspose(3, (1, 3, 3), strides=(1, 2, 2), padding="same", activation="sigmoid")(x)
    return _model(inputs, outputs, normal(4, 4, 8, 8, 3))
