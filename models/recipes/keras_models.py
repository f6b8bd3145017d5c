"""Keras models, exported by tf2onnx: with its optimizers (`tf_`), without (`tfraw_`), and from int8 TFLite."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers, ops

OPSET = 17


def conv(x, width, kernel=1, stride=1, activation="relu", depthwise=False):
    if depthwise:
        x = layers.DepthwiseConv2D(kernel, stride, "same", use_bias=False)(x)
    else:
        x = layers.Conv2D(width, kernel, stride, "same", use_bias=False)(x)
    x = layers.BatchNormalization()(x)
    return layers.Activation(activation)(x) if activation else x


def squeeze_excite(x, gate="sigmoid"):
    width = x.shape[-1]
    scale = layers.GlobalAveragePooling2D(keepdims=True)(x)
    scale = layers.Conv2D(max(width // 8, 2), 1, activation="relu")(scale)
    return x * layers.Conv2D(width, 1, activation=gate)(scale)


def inverted_residual(x, width, stride, kernel=3, activation="relu6", gate=None):
    y = conv(x, 3 * x.shape[-1], activation=activation)
    y = conv(y, None, kernel, stride, activation, depthwise=True)
    if gate:
        y = squeeze_excite(y, gate)
    y = conv(y, width, activation=None)
    return x + y if stride == 1 and x.shape[-1] == width else y


def classify(x, classes=10):
    return layers.Dense(classes)(layers.GlobalAveragePooling2D()(x))


def efficientnet(x):
    x = conv(x, 8, 3, 2, "swish")
    for width, stride, kernel in [(12, 2, 3), (12, 1, 3), (16, 2, 5), (16, 1, 5), (24, 2, 3), (24, 1, 3)]:
        x = inverted_residual(x, width, stride, kernel, "swish", "sigmoid")
    return classify(conv(x, 48, activation="swish"))


def mobilenet_v3(x):
    x = conv(x, 8, 3, 2, "hard_swish")
    x = inverted_residual(x, 16, 2, activation="relu")
    for width, stride in [(16, 1), (24, 2), (24, 1), (32, 2), (32, 1)]:
        x = inverted_residual(x, width, stride, 5, "hard_swish", "sigmoid")
    return classify(conv(x, 64, activation="hard_swish"))


def resnet(x):
    x = conv(x, 8, 7, 2)
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for width, stride in [(32, 1), (32, 1), (48, 2), (48, 1), (64, 2), (64, 1)]:
        shortcut = x if x.shape[-1] == width else conv(x, width, 1, stride, None)
        y = conv(conv(conv(x, width // 4), width // 4, 3, stride), width, activation=None)
        x = layers.ReLU()(shortcut + y)
    return classify(x)


def ssdlite(x):
    x = conv(x, 8, 3, 2, "relu6")
    boxes, scores = [], []
    for level, width in enumerate([8, 12, 16, 16]):
        x = inverted_residual(inverted_residual(x, width, 2), width, 1)
        if level:
            for head, size in ((boxes, 4), (scores, 5)):
                y = layers.Conv2D(3 * size, 1)(conv(x, None, 3, activation="relu6", depthwise=True))
                head.append(layers.Reshape((-1, size))(y))
    return [layers.Concatenate(1)(boxes), layers.Softmax()(layers.Concatenate(1)(scores))]


def yolo_v4_tiny(x):
    def unit(x, width, kernel=3, stride=1):
        return conv(x, width, kernel, stride, "leaky_relu")

    def cross_stage(x, width):
        x = unit(x, width)
        first = unit(ops.split(x, 2, axis=-1)[1], width // 2)
        joined = unit(layers.Concatenate()([unit(first, width // 2), first]), width, 1)
        return layers.MaxPooling2D()(layers.Concatenate()([x, joined])), joined

    def decode(x, stride):
        height, width = x.shape[1:3]
        y = layers.Reshape((height, width, 3, 9))(layers.Conv2D(27, 1)(x))
        grid = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)[:, :, None].astype("float32")
        anchors = np.float32([[1, 2], [2, 1], [3, 3]]) * stride
        centre = (ops.sigmoid(y[..., :2]) + grid) * stride
        extent = ops.square(2 * ops.sigmoid(y[..., 2:4])) * anchors
        return layers.Reshape((-1, 9))(layers.Concatenate()([centre, extent, ops.sigmoid(y[..., 4:])]))

    x = unit(unit(x, 8, 3, 2), 8, 3, 2)
    x, _ = cross_stage(x, 8)
    x, _ = cross_stage(x, 12)
    x, fine = cross_stage(x, 16)
    x = unit(unit(x, 24), 12, 1)
    merged = layers.Concatenate()([layers.UpSampling2D()(unit(x, 8, 1)), fine])
    return layers.Concatenate(1)([decode(unit(x, 16), 32), decode(unit(merged, 16), 16)])


def unet(x):
    skips = []
    for width in (8, 12, 16):
        skips.append(conv(conv(x, width, 3), width, 3))
        x = layers.MaxPooling2D()(skips[-1])
    x = conv(x, 24, 3)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = conv(layers.Concatenate()([x, skip]), skip.shape[-1], 3)
    return layers.Conv2D(3, 1)(x)


def attention_unet(x):
    """With instance normalization, which Keras writes as GroupNormalization."""

    def block(x, width):
        x = layers.Conv2D(width, 3, padding="same")(x)
        return layers.LeakyReLU(0.1)(layers.GroupNormalization(-1)(x))

    skips = []
    for width in (8, 16):
        skips.append(block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 32)
    for skip in reversed(skips):
        width = skip.shape[-1]
        x = layers.UpSampling2D()(x)
        gate = layers.ReLU()(layers.Conv2D(width // 2, 1)(x) + layers.Conv2D(width // 2, 1)(skip))
        x = block(layers.Concatenate()([x, skip * layers.Conv2D(1, 1, activation="sigmoid")(gate)]), width)
    return layers.Conv2D(3, 1, activation="softmax")(x)


def rcan(x):
    """Super-resolution by channel attention and two pixel shuffles."""
    x = head = layers.Conv2D(12, 3, padding="same")(x)
    for _ in range(3):
        y = layers.PReLU(shared_axes=(1, 2))(layers.Conv2D(12, 3, padding="same")(x))
        x = x + squeeze_excite(layers.Conv2D(12, 3, padding="same")(y))
    x = x + head
    for width in (8, 3):
        x = layers.Conv2D(4 * width, 3, padding="same")(x)
        x = layers.Lambda(lambda y: tf.nn.depth_to_space(y, 2))(x)
    return x


def mlp_mixer(x):
    def mlp(x, hidden):
        return layers.Dense(x.shape[-1])(layers.Activation(lambda y: ops.gelu(y, True))(layers.Dense(hidden)(x)))

    x = layers.Reshape((-1, 32))(layers.Conv2D(32, 8, 8)(x))
    for _ in range(2):
        x = x + layers.Permute((2, 1))(mlp(layers.Permute((2, 1))(layers.LayerNormalization()(x)), 12))
        x = x + mlp(layers.LayerNormalization()(x), 48)
    return layers.Dense(10)(layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x)))


def crnn(x):
    """Sound-event detection: convolutions over a mel spectrogram, then a bidirectional GRU over time."""
    for width in (8, 16, 16):
        x = layers.MaxPooling2D((1, 2))(conv(x, width, 3))
    x = layers.Reshape((-1, x.shape[2] * x.shape[3]))(x)
    return layers.Dense(10, "sigmoid")(layers.Bidirectional(layers.GRU(16, return_sequences=True))(x))


def keyword_spotter(x):
    """DS-CNN, ending in a flatten and a dense layer."""
    x = conv(x, 32, (10, 4), 2)
    for _ in range(4):
        x = conv(conv(x, None, 3, depthwise=True), 32)
    return layers.Dense(12)(layers.Flatten()(layers.AveragePooling2D((7, 5))(x)))


def build(body, shape):
    """A model whose every weight is seeded noise: the usual zeros and ones would hide a misplaced axis."""
    keras.backend.clear_session()
    tf2onnx.utils.INTERNAL_NAME = 1  # a counter in names, which would depend on the models built before
    x = keras.Input(batch_shape=shape, name="input")
    model = keras.Model(x, body(x))
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(random.uniform(0.7, 1.3, weight.shape))
        elif weight.name.endswith("kernel"):
            fan_in = np.prod(weight.shape[:2] if "depthwise" in weight.path else weight.shape[:-1])
            weight.assign(random.normal(0, (1.5 / fan_in) ** 0.5, weight.shape))
        else:
            weight.assign(random.normal(0, 0.1, weight.shape))
    return model


def export(body, shape, optimizers=None):
    signature = [tf.TensorSpec(shape, tf.float32, name="input")]
    return tf2onnx.convert.from_keras(build(body, shape), signature, OPSET, optimizers=optimizers)[0]


def export_int8(body, shape):
    random = np.random.default_rng(0)
    converter = tf.lite.TFLiteConverter.from_keras_model(build(body, shape))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([random.standard_normal(shape, np.float32)] for _ in range(4))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        path.write_bytes(converter.convert())
        return tf2onnx.convert.from_tflite(str(path), opset=OPSET)[0]


RECIPES = {
    "tf_attention_unet": lambda: export(attention_unet, (None, None, None, 3)),
    "tf_crnn_gru": lambda: export(crnn, (1, 400, 64, 1)),
    "tf_efficientnet": lambda: export(efficientnet, (None, 224, 224, 3)),
    "tf_mlp_mixer": lambda: export(mlp_mixer, (None, 128, 160, 3)),
    "tf_rcan": lambda: export(rcan, (1, None, None, 3)),
    "tf_yolov4_tiny": lambda: export(yolo_v4_tiny, (1, 320, 416, 3)),
    "tfraw_resnet": lambda: export(resnet, (None, 224, 224, 3), optimizers={}),
    "tfraw_ssdlite": lambda: export(ssdlite, (1, 320, 320, 3), optimizers={}),
    "tflite_int8_kws": lambda: export_int8(keyword_spotter, (1, 98, 40, 1)),
    "tflite_int8_mobilenetv3": lambda: export_int8(mobilenet_v3, (1, 224, 224, 3)),
    "tflite_int8_unet": lambda: export_int8(unet, (1, 128, 160, 3)),
}
