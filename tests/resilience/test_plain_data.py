"""What travels between nodes, and what `state=` saves, comes back whole and runs no code."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from hvd_sparse.checkpoint.plain_data import decode, encode


def test_plain_values_keep_their_types():
    value = {1: (2.5, None, [True, "é"]), "tuple": {3}, (4, 5): Counter({6: 2}), "raw": b"\0\xff"}
    value |= {"random": random.getstate(), "largest": float("inf")}
    assert decode(encode(value)) == value
    assert type(decode(encode(value))[4, 5]) is Counter


def test_tensors_may_share_memory_and_have_any_layout():
    matrix = torch.randn(3, 4).bfloat16()
    tensors = [matrix, matrix.T, matrix[0, 0], matrix[:0], torch.get_rng_state()]
    torch.testing.assert_close(decode(encode(tensors)), tensors, rtol=0, atol=0)
    np.testing.assert_equal(decode(encode(np.random.get_state())), np.random.get_state())


def test_an_object_is_refused():
    with pytest.raises(TypeError, match="a Random is neither"):
        encode({"generator": random.Random()})
