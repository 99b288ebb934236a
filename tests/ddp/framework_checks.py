"""What the cases of all frameworks compare."""

import pytest
import ranks
import torch


def assert_close(one, other, tolerance=2e-5):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)


def assert_same(one, other):
    assert_close(one, other, tolerance=0)


def assert_different(one, other):
    assert ranks.digest(one.parameters()) != ranks.digest(other.parameters())


def assert_wire_agrees(stock_bytes, own_bytes, stats):
    """Both runs also carry the framework's own traffic, such as the first weights."""
    assert stats.bytes_sent < stats.dense_bytes / 4
    saved = pytest.approx(stats.dense_bytes - stats.bytes_sent, rel=0.05)
    assert stock_bytes - own_bytes == saved, (stock_bytes, own_bytes, stats)
