"""PyTorch in one process, whose threads use all the cores."""

import torch
from torch.nn import functional

from benchmarks import training
from benchmarks.case import Case


def _gpt2_loss(w, tokens):
    def dense(x, name):
        return functional.linear(x, w[f"{name}.weight"].T, w[f"{name}.bias"])

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    x = (
        functional.embedding(tokens[:, :-1], w["wte.weight"])
        + w["wpe.weight"][: tokens.shape[1] - 1]
    )
    for layer in (f"h.{i}" for i in range(training.GPT2["n_layer"])):
        mixed = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        heads = mixed.unflatten(2, (3 * training.GPT2["n_head"], -1)).transpose(1, 2)
        seen = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + dense(seen.transpose(1, 2).flatten(2), f"{layer}.attn.c_proj")
        hidden = dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        x = x + dense(functional.gelu(hidden, approximate="tanh"), f"{layer}.mlp.c_proj")
    logits = functional.linear(norm(x, "ln_f"), w["wte.weight"])
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _resnet_loss(w, images, labels):
    def layer(x, name, stride):
        x = functional.conv2d(x, w[name], None, stride, w[name].shape[-1] // 2)
        return functional.batch_norm(x, None, None, w[f"{name}.weight"], w[f"{name}.bias"], True)

    def pool(x):
        return functional.max_pool2d(x, 3, 2, 1)

    x = training.resnet_features(layer, functional.relu, pool, images.permute(0, 3, 1, 2))
    return functional.cross_entropy(x.mean((2, 3)) @ w["head.weight"] + w["head.bias"], labels)


def train(name: str) -> Case:
    arrays, batch = training.MODELS[name]()
    w = {key: torch.from_numpy(x) for key, x in arrays.items()}
    for key, x in w.items():
        is_filter = x.ndim == 4
        x = x.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) if is_filter else x
        w[key] = x.requires_grad_()
    optimizer = torch.optim.AdamW(w.values(), training.RATE, fused=True)
    loss_of, batch = (
        {"gpt2": _gpt2_loss, "resnet": _resnet_loss}[name],
        [*map(torch.from_numpy, batch)],
    )

    def run(calls: int):
        for _ in range(calls):
            optimizer.zero_grad()
            loss = loss_of(w, *batch)
            loss.backward()
            optimizer.step()
        return loss.detach()

    return Case(run, lambda loss, _: [loss])
