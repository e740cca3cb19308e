"""Trains a small Llama twice, with attn and with PyTorch's attention, and plots both losses.

The text is the reference manual that comes with Python, byte by byte.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import attn
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, WIDTH, HEADS, KEY_HEADS, D = 4, 512, 8, 2, 64
BATCH, LENGTH = 16, 1000
Attention = Callable[..., Tensor]


def _rotate(x: Tensor) -> Tensor:
    rates = 10000 ** -torch.linspace(0, 1 - 2 / D, D // 2, device=x.device)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
    cos, sin, (left, right) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(x.dtype)


class _Layer(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.norms = nn.ModuleList([nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * D, bias=False)
        self.out = nn.Linear(HEADS * D, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 6 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (-1, D)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        o = self.attention(_rotate(q), _rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(o.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return torch.add(x, self.down(F.silu(gate) * value))


def train(attention: Attention, text: Tensor, steps: int) -> list[float]:
    """Each call starts from the same weights, and sees the same batches."""
    torch.manual_seed(0)
    layers = [_Layer(attention) for _ in range(LAYERS)]
    model = nn.Sequential(
        nn.Embedding(256, WIDTH), *layers, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
    ).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
    losses = []
    for starts in torch.randint(len(text) - LENGTH, (steps, BATCH, 1)):
        tokens = text[(starts + torch.arange(LENGTH + 1)).to(text.device)]
        with torch.autocast(text.device.type, torch.bfloat16):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        rates.step()
        losses.append(loss.item())
    return losses


def plot(curves: dict[str, list[float]], card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss", title=f"A small Llama on an {card}")
    axes.plot(curves["sdpa"], color="#afb8c1", linewidth=4, label="sdpa")
    axes.plot(curves["attn"], color="#1f6feb", linewidth=1, label="attn")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.loss_curve", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("build/bench"), help="a folder")
    folder = parser.parse_args().output
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    text = torch.tensor(list("".join(topics.values()).encode()), device="cuda")
    curves = {
        "attn": train(attn.scaled_dot_product_attention, text, 300),
        "sdpa": train(F.scaled_dot_product_attention, text, 300),
    }
    gap = max(abs(ours - theirs) for ours, theirs in zip(*curves.values(), strict=True))
    for name, losses in curves.items():
        print(f"{name}: from {losses[0]:.4f} to {losses[-1]:.4f}")
    print(f"largest difference at any step: {gap:.4f}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "loss_curve.json").write_text(json.dumps(curves))
    plot(curves, torch.cuda.get_device_name(), folder / "loss_curve.png")


if __name__ == "__main__":
    main()
