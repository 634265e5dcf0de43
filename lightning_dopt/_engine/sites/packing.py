"""Tensors and JSON in one file with a checksum. Reading one runs no code, whoever has written it.

A file is the length of its JSON, the JSON, the tensors' bytes, and the SHA-256 of all that.
"""

import hashlib
import json
import math
from typing import Any

import torch
from torch import Tensor

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_CHECKSUM = 32


class Damaged(ValueError):
    """Its message says how, in words that can follow a file's name."""


def checksum_of(content: bytes) -> str:
    return content[-_CHECKSUM:].hex()


def pack(value: Any) -> bytes:
    """``value`` is made of dicts, lists, tuples, numbers, texts and tensors on the host."""
    tensors: list[Tensor] = []

    def plain(item: Any) -> Any:
        if isinstance(item, Tensor):
            tensors.append(item)
            return {"tensor": [str(item.dtype), list(item.shape)]}
        if isinstance(item, dict):
            return {"dict": [[plain(key), plain(each)] for key, each in item.items()]}
        if isinstance(item, tuple):
            return {"tuple": list(map(plain, item))}
        return list(map(plain, item)) if isinstance(item, list) else item

    text = json.dumps(plain(value)).encode()
    raw = (each.reshape(-1).clone().view(torch.uint8).numpy().data for each in tensors if each.numel())
    content = b"".join([len(text).to_bytes(8, "little"), text, *raw])
    return content + hashlib.sha256(content).digest()


def unpack(content: bytes) -> Any:
    body = memoryview(content)[:-_CHECKSUM]
    if hashlib.sha256(body).digest() != content[-_CHECKSUM:]:
        raise Damaged("is cut short or damaged")
    position = 8 + int.from_bytes(body[:8], "little")

    def built(item: Any) -> Any:
        nonlocal position
        if not isinstance(item, dict):
            return list(map(built, item)) if isinstance(item, list) else item
        if "dict" in item:
            return {built(key): built(each) for key, each in item["dict"]}
        if "tuple" in item:
            return tuple(map(built, item["tuple"]))
        name, shape = item["tensor"]
        size = math.prod(shape) * _DTYPES[name].itemsize
        raw = bytearray(body[position : position + size])
        position += size
        flat = torch.frombuffer(raw, dtype=_DTYPES[name]) if size else torch.empty(0, dtype=_DTYPES[name])
        return flat.view(shape)

    try:
        return built(json.loads(bytes(body[8:position])))
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise Damaged(f"is not in this library's format ({type(error).__name__})") from None
