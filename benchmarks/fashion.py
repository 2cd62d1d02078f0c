"""Two-view Fashion-MNIST from shards: accuracy, time and memory at 7,000 and 70,000 rows.

    python -m benchmarks.fashion IDX_FOLDER [key=value …]

IDX_FOLDER holds the four .gz files; Debian's dataset-fashion-mnist has them. One view is the image turned by up
to 45°, the other a different image of its class under uniform noise.
"""

from __future__ import annotations

import argparse
import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.timing import timed_command


def two_views(folder: Path) -> dict[str, np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        files = (gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()) for part in ("train", "t10k"))
        return np.concatenate([np.frombuffer(content, np.uint8, offset=header) for content in files])

    images, labels, rng = (
        read("images-idx3", 16).reshape(-1, 784) / np.float32(255),
        read("labels-idx1", 8),
        np.random.default_rng(0),
    )
    angles = torch.from_numpy(rng.uniform(-np.pi / 4, np.pi / 4, len(labels))).float()
    turns = torch.stack([angles.cos(), -angles.sin(), 0 * angles, angles.sin(), angles.cos(), 0 * angles], dim=1)
    squares = torch.from_numpy(images).view(-1, 1, 28, 28)
    turned = F.grid_sample(
        squares, F.affine_grid(turns.view(-1, 2, 3), list(squares.shape), False), align_corners=False
    )
    other = np.empty(len(labels), int)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        other[members] = np.roll(members, 1)
    noisy = np.clip(images[other] + rng.random(images.shape, np.float32), 0, 1)
    return {"turned": turned.flatten(1).numpy(), "noisy": noisy, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("keys", nargs="*", default=["method.name=drumvc", "simulate.aligned=0.5", "cluster.workers=2"])
    parser.add_argument("--rows", type=int, nargs="+", default=[7000, 70_000])
    args = parser.parse_args()
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(f"{scratch}/data.npz", **{name: array[:rows] for name, array in two_views(args.folder).items()})
            timed_command("pack", f"{scratch}/data.npz", f"{scratch}/shards")
            cost = timed_command(
                "train", f"data.path={scratch}/shards", f"out={scratch}/run", "tracking.enabled=false", *args.keys
            )
            print(
                f"{rows:,} rows: {cost.seconds:.0f} s, {cost.megabytes:,.0f} MB",
                json.loads(Path(scratch, "run/metrics.json").read_text()),
            )


if __name__ == "__main__":
    main()
