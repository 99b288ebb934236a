"""`flatten_spectrum`, which local steps apply to each of Adam's matrices."""

import pytest
import torch
from small_training import adam, local, make_model, noise, replicas, sgd

from hvd_sparse.sync.local.flattening import BLOCK_ROWS, FLOOR, KNEE, flatten_spectrum


def lopsided(shape):
    """One direction holds most of its norm."""
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    return (noise((rows, columns), 1) + 3 * noise((rows, 1), 2) * noise((1, columns), 3)).view(
        shape
    )


@pytest.mark.parametrize("shape", [(64, 80), (200, 150), (150, 200), (1, 5000), (70, 8, 3, 3)])
def test_it_maps_each_blocks_singular_values_as_the_formula_says(shape):
    matrix = lopsided(shape).flatten(1).double()
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    knee, blocks = KNEE * wide.square().sum() / len(wide), []
    for block in wide.split(BLOCK_ROWS):
        left, values, right = torch.linalg.svd(block, full_matrices=False)
        blocks.append(left * (values * (FLOOR + 1 / (1 + values**2 / knee))) @ right)
    expected = torch.cat(blocks) if wide is matrix else torch.cat(blocks).T
    expected *= matrix.norm() / expected.norm()
    with torch.autocast("cpu"):
        found = flatten_spectrum(lopsided(shape))
    torch.testing.assert_close(found, expected.float().reshape(shape), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-12, 1, 1e12])
def test_zeros_stay_zeros_at_any_scale(scale):
    mask = noise((96, 80), 4) > 0
    found = flatten_spectrum(lopsided((96, 80)) * mask * scale)
    assert found.isfinite().all()
    assert not found[~mask].any()


@pytest.mark.parametrize(
    ("make_optimizer", "options", "is_flattened"),
    [
        (adam, {}, True),
        (adam, {"exclude": "body"}, False),
        (adam, {"momentum": "keep"}, False),
        (sgd, {}, False),
    ],
)
def test_a_sync_flattens_only_adams_compressed_matrices(make_optimizer, options, is_flattened):
    def loss(model, step, rank):
        return (model["body"] * lopsided((64, 80))).sum()

    rank = replicas(lambda t: local(t, make_optimizer, "safe", loss=loss, **options).train(4))
    change = (rank.model["body"] - make_model()["body"]).detach()
    share_of_strongest = float(torch.linalg.svdvals(change)[0] / change.norm())
    assert (share_of_strongest < 0.55) == is_flattened, share_of_strongest
