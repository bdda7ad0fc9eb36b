"""Real models, with random weights. The rate is so small that all steps have one loss."""

import functools
from typing import Any

import numpy as np

Array = Any

RATE = 1e-10
GPT2 = {"n_layer": 6, "n_head": 12, "layer_norm_epsilon": 1e-5}  # It is distilgpt2.
RESNET_BLOCKS = [
    (64, 64),
    (64, 64),
    (64, 128),
    (128, 128),
    (128, 256),
    (256, 256),
    (256, 512),
    (512, 512),
]


def _weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """A vector called a weight is a scale, and so near 1."""
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) / 50 + (len(shape) == 1 and "weight" in name)
        for name, shape in shapes.items()
    }


def gpt2(rows: int = 8, length: int = 128) -> tuple[dict[str, Array], list[Array]]:
    layers = {"ln_f": (768,)}
    for i in range(GPT2["n_layer"]):
        own = {"ln_1": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
        own |= {"ln_2": (768,), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
        layers |= {f"h.{i}.{name}": shape for name, shape in own.items()}
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return _weights(shapes), [np.random.default_rng(1).integers(50257, size=(rows, length + 1))]


def resnet() -> tuple[dict[str, Array], list[Array]]:
    filters = {"stem": (7, 7, 3, 64)}
    for i, (given, made) in enumerate(RESNET_BLOCKS):
        filters |= {f"{i}.first": (3, 3, given, made), f"{i}.second": (3, 3, made, made)}
        filters |= {f"{i}.skip": (1, 1, given, made)} if given != made else {}
    shapes = {"head.weight": (512, 1000), "head.bias": (1000,)}
    for name, shape in filters.items():
        shapes |= {name: shape, f"{name}.weight": shape[-1:], f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(1)
    return _weights(shapes), [rng.random((16, 64, 64, 3), np.float32), rng.integers(1000, size=16)]


def resnet_features(layer: Any, relu: Any, pool: Any, x: Array) -> Array:
    """ResNet-18. `layer(x, name, stride)` is a convolution and a batch norm."""
    x = pool(relu(layer(x, "stem", 2)))
    for i, (given, made) in enumerate(RESNET_BLOCKS):
        skip = layer(x, f"{i}.skip", 2) if given != made else x
        x = relu(layer(relu(layer(x, f"{i}.first", made // given)), f"{i}.second", 1) + skip)
    return x


MODELS = {"gpt2": gpt2, "resnet": resnet}


def our_loss(name: str, w: dict[str, Array], x: Array, labels: Array = None) -> Array:
    from examples import finetune
    from parallel_device import nn

    def layer(x: Array, name: str, stride: int) -> Array:
        x = nn.conv2d(x, w[name], stride, len(w[name]) // 2)
        return nn.batch_norm(x, w[f"{name}.weight"], w[f"{name}.bias"])[0]

    if name == "gpt2":
        logits, labels = finetune.logits(w, GPT2, x[:, :-1]), x[:, 1:]
    else:
        features = resnet_features(layer, nn.relu, lambda x: nn.max_pool(x, 3, 2, 1), x)
        logits = features.mean((1, 2)) @ w["head.weight"] + w["head.bias"]
    return nn.sparse_softmax_cross_entropy(logits, labels).mean()


def answer(device: int, calls: int, name: str) -> list[Array]:
    return _answer(name)


@functools.cache
def _answer(name: str) -> list[Array]:
    w, batch = MODELS[name]()
    return [np.asarray(our_loss(name, w, *batch))]
