"""The contrastive loss, forward and backward on 256-wide codes: time at batch 256, and memory at a large batch.

python -m benchmarks.loss [--batch 32768]
"""

from __future__ import annotations

import argparse

import psutil
import torch

import mvdist
from benchmarks.plain import nt_xent
from benchmarks.timing import peak_memory, side_by_side


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32_768)
    codes = torch.randn(2, 256, 256, requires_grad=True)
    contenders = {
        "dense": lambda: nt_xent(torch.nn.functional.normalize(codes.flatten(0, 1))).backward(),
        "tiled": lambda: mvdist.contrastive_loss(*codes).backward(),
    }
    print("batch 256:", *(f"{name} {1e3 * s:.1f} ms" for name, s in side_by_side(contenders, calls=20).items()))
    large = torch.randn(2, parser.parse_args().batch, 256, requires_grad=True)
    before = psutil.Process().memory_info().rss / 1e6
    with peak_memory() as peak:
        mvdist.contrastive_loss(*large).backward()
    print(f"batch {large.shape[1]:,}: {peak.seconds:.0f} s, {peak.megabytes - before:.0f} MB extra")


if __name__ == "__main__":
    main()
