"""Flax NNX models, exported by jax2onnx."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax2onnx import to_onnx


class ResidualBlock(nnx.Module):
    def __init__(self, inputs, width, rngs):
        self.norms = nnx.List([nnx.GroupNorm(n, num_groups=4, rngs=rngs) for n in (inputs, width)])
        self.convs = nnx.List([nnx.Conv(n, width, (3, 3), rngs=rngs) for n in (inputs, width)])
        self.time = nnx.Linear(16, width, rngs=rngs)
        self.shortcut = nnx.Conv(inputs, width, (1, 1), rngs=rngs)

    def __call__(self, x, time):
        y = self.convs[0](nnx.silu(self.norms[0](x))) + self.time(time)[:, None, None]
        return self.shortcut(x) + self.convs[1](nnx.silu(self.norms[1](y)))


class Attention(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        batch, width = x.shape[0], x.shape[-1]
        size = width // self.heads
        q, k, v = (part.reshape(batch, -1, self.heads, size) for part in jnp.split(self.qkv(x), 3, axis=-1))
        weights = nnx.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * size**-0.5)
        return self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))


class DiffusionUNet(nnx.Module):
    """The denoiser of DDPM: GroupNorm, a time embedding, and attention at the lowest resolution."""

    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.down = nnx.List([ResidualBlock(8, 8, rngs), ResidualBlock(8, 16, rngs)])
        self.norm = nnx.GroupNorm(16, num_groups=4, rngs=rngs)
        self.attention = Attention(16, 2, rngs)
        self.up = nnx.List([ResidualBlock(32, 16, rngs), ResidualBlock(24, 8, rngs)])
        self.head = nnx.Conv(8, 3, (3, 3), rngs=rngs)

    def __call__(self, x, time):
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(block(x, time))
            x = nnx.avg_pool(skips[-1], window_shape=(2, 2), strides=(2, 2))
        x = x + self.attention(self.norm(x))
        for block in self.up:
            x = jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)
            x = block(jnp.concatenate([x, skips.pop()], axis=-1), time)
        return self.head(x)


class ConvNeXtBlock(nnx.Module):
    """Version 2, with global response normalization."""

    def __init__(self, width, rngs):
        self.mix = nnx.Conv(width, width, (7, 7), feature_group_count=width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.expand = nnx.Linear(width, 3 * width, rngs=rngs)
        self.scale = nnx.Param(jnp.ones(3 * width))
        self.project = nnx.Linear(3 * width, width, rngs=rngs)

    def __call__(self, x):
        y = nnx.gelu(self.expand(self.norm(self.mix(x))))
        response = jnp.sqrt(jnp.sum(y * y, axis=(1, 2), keepdims=True))
        y = y + self.scale[...] * y * response / (jnp.mean(response, axis=-1, keepdims=True) + 1e-6)
        return x + self.project(y)


def convnext_v2(rngs):
    return nnx.Sequential(
        nnx.Conv(3, 16, (4, 4), 4, rngs=rngs),
        nnx.LayerNorm(16, rngs=rngs),
        ConvNeXtBlock(16, rngs),
        ConvNeXtBlock(16, rngs),
        nnx.LayerNorm(16, rngs=rngs),
        nnx.Conv(16, 32, (2, 2), 2, rngs=rngs),
        ConvNeXtBlock(32, rngs),
        lambda x: jnp.mean(x, axis=(1, 2)),
        nnx.Linear(32, 10, rngs=rngs),
    )


class MetaFormerBlock(nnx.Module):
    def __init__(self, width, mixer, rngs):
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.mixer = mixer
        self.mlp = nnx.Sequential(
            nnx.Linear(width, 2 * width, rngs=rngs), nnx.gelu, nnx.Linear(2 * width, width, rngs=rngs)
        )

    def __call__(self, x):
        x = x + self.mixer(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


def caformer(rngs):
    """A hybrid: separable convolutions mix the early stages, attention the last."""

    def separable(width):
        depthwise = nnx.Conv(width, width, (5, 5), feature_group_count=width, rngs=rngs)
        return nnx.Sequential(
            nnx.Linear(width, width, rngs=rngs), nnx.relu, depthwise, nnx.Linear(width, width, rngs=rngs)
        )

    return nnx.Sequential(
        nnx.Conv(3, 12, (7, 7), 4, rngs=rngs),
        MetaFormerBlock(12, separable(12), rngs),
        nnx.Conv(12, 16, (3, 3), 2, rngs=rngs),
        MetaFormerBlock(16, separable(16), rngs),
        nnx.Conv(16, 32, (3, 3), 2, rngs=rngs),
        MetaFormerBlock(32, Attention(32, 4, rngs), rngs),
        lambda x: jnp.mean(x, axis=(1, 2)),
        nnx.Linear(32, 10, rngs=rngs),
    )


def export(make, **shapes):
    model = make(nnx.Rngs(0))
    random = np.random.default_rng(0)

    def vary(weight):
        """Biases and norms start as zeros and ones, which would hide a misplaced axis."""
        return weight + random.normal(0, 0.1, weight.shape).astype(np.float32) if weight.ndim == 1 else weight

    nnx.update(model, jax.tree.map(vary, nnx.state(model, nnx.Param)))
    return to_onnx(model, list(shapes.values()), opset=21, input_names=list(shapes))


RECIPES = {
    "jax_caformer": lambda: export(caformer, image=(1, 192, 224, 3)),
    "jax_convnextv2": lambda: export(convnext_v2, image=("B", 224, 224, 3)),
    "jax_ddpm_unet": lambda: export(DiffusionUNet, image=(1, 64, 80, 3), time=(1, 16)),
}
