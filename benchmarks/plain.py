"""RML's published network in stock modules and fp32: the benchmarks' baseline and the tests' oracle."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PlainFusion(nn.Module):
    def __init__(self, dims: list[int], width: int = 256, feedforward: int = 2048, hidden: int | None = None) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            nn.Sequential(
                nn.Linear(d, hidden or d), nn.GELU(), nn.Dropout(0.2), nn.Linear(hidden or d, width), nn.Dropout(0.2)
            )
            for d in dims
        )
        self.block = nn.TransformerEncoderLayer(width, 1, feedforward, dropout=0.3, batch_first=True, norm_first=True)
        self.block.dropout2 = nn.Sequential(nn.Dropout(0.3), nn.Dropout(0.3))  # type: ignore[assignment]
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, views: list[Tensor]) -> Tensor:
        tokens = torch.stack([encoder(x) for encoder, x in zip(self.encoders, views, strict=True)], dim=1)
        return F.normalize(self.project(self.norm(self.block(tokens)).sum(dim=1)))


def both_branches(views: list[Tensor], p: float = 0.25, r: float = 0.25, sigma: float = 0.4) -> list[Tensor]:
    """The noisy copy above the copy that lost views, as one batch."""
    count, device = len(views[0]), views[0].device
    subsets = torch.randint(1, 2 ** len(views) - 1, (count, 1), device=device)
    spared = torch.randperm(count, device=device)[:, None] >= int(r * count)
    usable = spared | ((subsets >> torch.arange(len(views), device=device)) & 1).bool()
    noised = torch.rand(count, len(views), device=device) < p
    return [
        torch.cat([x + sigma * torch.randn_like(x) * noised[:, v, None], x * usable[:, v, None]])
        for v, x in enumerate(views)
    ]


def nt_xent(codes: Tensor, temperature: float = 0.5) -> Tensor:
    logits = (codes @ codes.T / temperature).fill_diagonal_(-torch.inf)
    return 2 * F.cross_entropy(logits, torch.arange(len(codes), device=codes.device).roll(len(codes) // 2))
