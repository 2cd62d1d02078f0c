"""Models and checkpoints on disk: safetensors with a JSON description and a checksum. Nothing is pickled."""

from __future__ import annotations

import json
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from mvdist.errors import MvdistError
from mvdist.formats import format_header, migrate

_DESCRIPTION = "mvdist.json"  # a uint8 tensor, so that its size is not bound by the header's limit


class DamagedFile(MvdistError):
    pass


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    digest = xxhash.xxh3_64()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def encode(kind: str, tensors: dict[str, Tensor], description: dict[str, Any]) -> bytes:
    text = bytearray(json.dumps(format_header(kind) | description).encode())
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stored[_DESCRIPTION] = torch.frombuffer(text, dtype=torch.uint8)
    return safetensors.torch.save(stored | {"xxh3": _checksum(stored)})


def decode(kind: str, content: bytes, where: object) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{where} is damaged, or is not an mvdist {kind}: {error}") from None
    stored_checksum = tensors.pop("xxh3", None)
    if stored_checksum is None or stored_checksum.tolist() != _checksum(tensors).tolist():
        raise DamagedFile(f"{where} is damaged, or is not an mvdist {kind}: its checksum does not match")
    description = json.loads(tensors.pop(_DESCRIPTION).numpy().tobytes())
    return tensors, migrate(kind, description, where)


def with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")}
