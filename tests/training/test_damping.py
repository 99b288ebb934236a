"""`damp`, which local steps apply to each of Adam's pseudo-gradients."""

import functools

import pytest
import torch
from small_training import adam, local, make_model, noise, replicas, sgd

from hvd_sparse.sync.local.damping import FLOOR, KNEE, LARGE_STEP, damp


def lopsided(shape):
    """One direction holds most of its norm."""
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    strongest = 3 * noise((rows, 1), 2) * noise((1, columns), 3)
    return (noise((rows, columns), 1) + strongest).view(shape)


def flattened_by_svd(change, rows):
    matrix = change.flatten(1).double()
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    knee, blocks = KNEE * wide.square().sum() / len(wide), []
    for block in wide.split(rows):
        left, values, right = torch.linalg.svd(block, full_matrices=False)
        blocks.append(left * (values * (FLOOR + 1 / (1 + values**2 / knee))) @ right)
    flat = torch.cat(blocks) if wide is matrix else torch.cat(blocks).T
    return (flat * matrix.norm() / flat.norm()).float().reshape(change.shape)


@pytest.mark.parametrize("shape", [(64, 80), (200, 150), (150, 200), (1, 5000), (70, 8, 3, 3)])
@pytest.mark.parametrize(("steps", "rows"), [(4, 64), (15, 128), (4, None)])
@pytest.mark.parametrize(("size", "share"), [(1e4, 1), (1, 0.5), (1e-4, 0)])
def test_it_follows_the_formula(shape, steps, rows, size, share):
    change = lopsided(shape)
    weight = torch.full(shape, change.square().mean().sqrt().item() / (size * LARGE_STEP))
    expected = change.lerp((flattened_by_svd(change, rows) if rows else change) / 2, share)
    with torch.autocast("cpu"):
        found = damp(change, weight, outer_rate=4, steps=steps, flattens=bool(rows))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-12, 1, 1e12])
def test_zeros_stay_zeros_at_any_scale(scale):
    mask = noise((96, 80), 4) > 0
    found = damp(lopsided((96, 80)) * mask * scale, torch.zeros(96, 80), 2, steps=4, flattens=True)
    assert found.isfinite().all()
    assert not found[~mask].any()


@pytest.mark.parametrize(
    ("make_optimizer", "options", "is_flattened"),
    [
        (functools.partial(adam, lr=0.1), {}, True),
        (functools.partial(adam, lr=1e-4), {}, False),
        (functools.partial(adam, lr=0.1), {"exclude": "body"}, False),
        (functools.partial(adam, lr=0.1), {"momentum": "keep"}, False),
        (sgd, {}, False),
    ],
)
def test_a_sync_flattens_only_adams_large_compressed_steps(make_optimizer, options, is_flattened):
    def loss(model, step, rank):
        return (model["body"] * lopsided((64, 80))).sum()

    rank = replicas(lambda t: local(t, make_optimizer, "safe", loss=loss, **options).train(4))
    change = (rank.model["body"] - make_model()["body"]).detach()
    share_of_strongest = float(torch.linalg.svdvals(change)[0] / change.norm())
    assert (share_of_strongest < 0.55) == is_flattened, share_of_strongest
