"""Reads and rewrites saved feedback, by the format that docs/internals/formats.md defines."""

import json
import zlib
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hvd_sparse.allreduce.feedback import Piece

INDEX = "feedback-index.safetensors"


def read_index(folder):
    """Returns the save's description, with its `step`, `order` and `settings`."""
    with safe_open(Path(folder, INDEX), "pt") as file:
        return json.loads(file.metadata()["contents"])


def rank_file(folder, rank):
    return Path(folder, read_index(folder)["save"], f"rank-{rank:05}.safetensors")


def read_pieces(folder, rank):
    """Returns a rank's feedback, as a list of pieces for each tensor's name."""
    feedback = {}
    for key, values in sorted(load_file(rank_file(folder, rank)).items()):
        if key != "own":
            role, start, name = key.split("/", 2)
            feedback.setdefault(name, []).append(Piece(role, int(start), values.clone()))
    return feedback


def rewrite(path, *, tensors=None, contents=None, text=None, **metadata):
    """Changes a file of a save, and gives it a checksum that is right."""
    with safe_open(path, "pt") as file:
        old = file.metadata()
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()} | (tensors or {})  # noqa: SIM118
    if text is None:
        text = json.dumps(json.loads(old["contents"]) | (contents or {}))
    data = text.encode() + b"".join(
        key.encode() + tensors[key].reshape(-1).view(torch.uint8).numpy().tobytes()
        for key in sorted(tensors)
    )
    save_file(
        tensors, path, old | {"contents": text, "crc32": f"{zlib.crc32(data):08x}"} | metadata
    )


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
