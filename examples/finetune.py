"""Fine-tune GPT-2 on a text, in plain NumPy, and let it write.

    python examples/finetune.py --text my.txt --prompt "Once upon a time"

It needs the `finetune` extra, which `all` includes.
It saves when it ends or gets SIGTERM, and a later run goes on from there on any number of devices.
"""

import argparse
import json
import signal
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import parallel_device as pdev
from parallel_device import nn

ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def logits(w, config, tokens):
    """The model. It is the same code whether its weights are replicated or sharded."""

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        return nn.layer_norm(
            x, w[f"{name}.weight"], w[f"{name}.bias"], epsilon=config["layer_norm_epsilon"]
        )

    x = w["wte.weight"][tokens] + w["wpe.weight"][: tokens.shape[1]]
    for layer in (f"h.{i}" for i in range(config["n_layer"])):
        mixed = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        heads = mixed.reshape(*tokens.shape, 3 * config["n_head"], -1).swapaxes(1, 2)
        seen = nn.attention(*np.split(heads, 3, 1), causal=True)
        x = x + dense(seen.swapaxes(1, 2).reshape(x.shape), f"{layer}.attn.c_proj")
        hidden = nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"), approximate=True)
        x = x + dense(hidden, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def training_step(w, config, optimizer):
    @pdev.function
    def step(tokens):
        with pdev.GradientTape() as tape:
            loss = nn.sparse_softmax_cross_entropy(
                logits(w, config, tokens[:, :-1]), tokens[:, 1:]
            ).mean()
        optimizer.step(tape.gradient(loss, w))
        return loss

    return step


def folder_of(model):
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            model, allow_patterns=["model.safetensors", "config.json", "tokenizer.json"]
        )
    )


def load(folder, device, shard):
    """The file also holds each layer's causal mask, and may hold the embeddings twice."""
    weights, config = {}, json.loads((folder / "config.json").read_text())
    for name, usual in ASSUMED.items():
        if config.get(name, usual) != usual:
            raise SystemExit(f"this program needs {name}={usual}, and the model has {config[name]}")
    for name, x in pdev.read(folder / "model.safetensors", dtype="float32", device=device).items():
        if not name.endswith((".attn.bias", ".masked_bias", "lm_head.weight")):
            placed = x if shard and x.ndim > 1 else device.replicate(x)
            weights[name.removeprefix("transformer.")] = pdev.Variable(placed)
    return weights, config


def generate(w, config, tokens, count, rng):
    for _ in range(count):
        scores = np.asarray(logits(w, config, np.array([tokens[-config["n_positions"] :]]))[0, -1])
        tokens = [*tokens, int(np.argmax(scores / 0.7 + rng.gumbel(size=len(scores))))]
    return tokens


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own manual)")
    parser.add_argument("--prompt", default="A class is")
    parser.add_argument("--run", default="finetuned", help="the folder for checkpoints")
    parser.add_argument("--shard", action="store_true", help="split the weights, to save memory")
    parser.add_argument("--devices", type=int, help="(default: one for each core)")
    for name, default in ("steps", 30), ("batch", 8), ("length", 128), ("tokens", 30):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    folder, device = folder_of(options.model), pdev.ParallelDevice(options.devices)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    ids = np.array(tokenizer.encode(text).ids)
    w, config = load(folder, device, options.shard)
    if options.length > (most := min(len(ids) - 1, config["n_positions"])):
        parser.error(f"this text and this model allow a --length of {most} at most")
    rate = pdev.optim.warmup_cosine(1e-4, options.steps // 10, options.steps)
    optimizer = pdev.optim.AdamW(w, rate, clip_norm=1)
    state, saves = (
        {"w": w, "optimizer": optimizer.state},
        pdev.CheckpointManager(options.run, keep=1),
    )
    if saves.latest_step is not None:
        saves.restore(state)

    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    step, done = training_step(w, config, optimizer), saves.latest_step or 0
    for i in (progress := trange(done, options.steps, initial=done, total=options.steps)):
        starts = np.random.default_rng(i).integers(len(ids) - options.length, size=options.batch)
        loss = step(device.distribute(ids[starts[:, None] + np.arange(options.length + 1)]))
        progress.set_postfix(loss=f"{float(loss):.4f}")
        if stops or i + 1 == options.steps:
            saves.save(i + 1, state)
        if stops:
            return print(f"Saved step {i + 1}. Run this again to go on.")
    prompt = list(tokenizer.encode(options.prompt).ids) or [config["eos_token_id"]]
    print(tokenizer.decode(generate(w, config, prompt, options.tokens, np.random.default_rng(0))))


if __name__ == "__main__":
    main()
