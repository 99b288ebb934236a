"""Packs rows of floats and small integers into bytes, and unpacks them."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def pack_floats(values: Tensor) -> Tensor:
    return values.reshape(-1).contiguous().view(torch.uint8).view(len(values), -1)


def unpack_floats(payload: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    # A payload may be unaligned. Its copy is aligned, so it can be viewed as `dtype`.
    return payload.reshape(-1).clone().view(dtype).view(len(payload), -1)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs each row's codes into bytes, from the lowest bits up, and pads the last with zeros."""
    per_byte = 8 // bits
    codes = pad(codes.to(torch.uint8), (0, -codes.shape[1] % per_byte))
    shifted = codes.reshape(len(codes), -1, per_byte) << _shifts(bits, codes.device)
    return shifted.sum(2, dtype=torch.uint8)


def unpack_bits(payload: Tensor, bits: int, count: int) -> Tensor:
    codes: Tensor = payload.unsqueeze(2) >> _shifts(bits, payload.device) & (2**bits - 1)
    return codes.flatten(1)[:, :count]
