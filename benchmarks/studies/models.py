"""The memory of a training step, and how far results are from PyTorch's.

The last two need torch and transformers, and one of them downloads distilgpt2.
"""

from pathlib import Path

import numpy as np

import parallel_device as pdev
from benchmarks.implementations.with_ours import device, train
from benchmarks.report import Line, figure, judged
from benchmarks.studies import Study
from benchmarks.studies.processes import MB, everyone, peak_resident
from benchmarks.team import Team
from examples import finetune

_WEIGHTS = 81_912_576 * 4 / MB


def _peak(shard: bool) -> tuple[float, float]:
    """What a worker has held at most, and what the graph expects."""
    run = train("gpt2", shard, rows=len(device), length=16).run
    workers = everyone()[1:]
    for process in workers:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    run(4)
    return max(map(peak_resident, workers)), max(run.step.trace(*run.batch).peak_bytes) / MB


def memory() -> list[Line]:
    found = []
    for shard in False, True:
        with Team("ours") as team:
            found += team.call(_peak, shard)
    (whole, whole_expected), (sharded, sharded_expected) = found
    return [
        ("replicated, MB", figure(whole), "", f"  the graph expects {whole_expected:,.0f}"),
        ("  over weights, gradients, state", *judged(whole / (4 * _WEIGHTS), 1.3)),
        ("sharded, MB", figure(sharded), "", f"  the graph expects {sharded_expected:,.0f}"),
        ("  over replicated", *judged(sharded / whole, 0.7)),
    ]


def _apart(name: str, ours, theirs, bound: float) -> Line:
    error = np.abs(np.asarray(ours) - np.asarray(theirs)).max() / np.abs(np.asarray(theirs)).max()
    return name, f"{error:.1e}", f"{bound:g}", "met" if error <= bound else "MISSED"


def optimizers() -> list[Line]:
    import torch

    rng, lines = np.random.default_rng(0), []
    start, noise = rng.normal(size=(7, 3)), rng.normal(size=(100, 7, 3))
    for name, options in [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.8, 0.9)}),
        ("AdamW", {"weight_decay": 0.3}),
    ]:
        w, its = pdev.Variable(device.distribute(start)), torch.tensor(start, requires_grad=True)
        ours = getattr(pdev.optim, name)(w, 0.02, clip_norm=6, **options)
        theirs = getattr(torch.optim, name)([its], 0.02, **options)
        for one in noise:
            ours.step(w + one)
            its.grad = its.detach() + torch.tensor(one)
            torch.nn.utils.clip_grad_norm_([its], 6)
            theirs.step()
        lines.append(_apart(f"{name}, 100 steps", w, its.detach(), 1e-12))
    return lines


def distilgpt2() -> list[Line]:
    import torch
    import transformers

    folder, lines = finetune.folder_of("distilbert/distilgpt2"), []
    ids = transformers.AutoTokenizer.from_pretrained(folder)(finetune.topics["class"][:2000])
    tokens = np.reshape(ids["input_ids"][: 4 * 65], (4, 65))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    given, losses = torch.from_numpy(tokens), []
    logits, optimizer = model(given).logits.detach(), torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(5):
        optimizer.zero_grad()
        (loss := model(given, labels=given).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    for name, shard in ("replicated", False), ("sharded", True):
        (w, config), batch = finetune.load(folder, device, shard), device.distribute(tokens)
        lines.append(_apart(f"logits, {name}", finetune.logits(w, config, batch), logits, 1e-4))
        step = finetune.training_step(w, config, pdev.optim.AdamW(w, 1e-4))
        lines.append(
            _apart(f"5 losses, {name}", [float(step(batch)) for _ in losses], losses, 1e-4)
        )
    return lines


_APART = ("apart from PyTorch", "relative", "at most")
STUDIES = [
    Study("memory", ("a worker's peak", "measured", "at most"), memory),
    Study("optimizers", _APART, optimizers),
    Study("distilgpt2", _APART, distilgpt2),
]
