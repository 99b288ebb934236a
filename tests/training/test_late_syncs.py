"""`local_steps` with `staleness=1`, where a sync travels during the next step."""

import copy
import functools
import threading
from unittest import mock

import pytest
import torch
from inprocess import on_ranks
from small_training import adamw, bowl, digest, local, make_model, replicas, sgd, slope

from hvd_sparse.sync.local.averaging import Averaging

late = functools.partial(local, staleness=1)


def flushed(rank):
    rank.optimizer.flush()
    return rank


def test_the_next_gradient_is_taken_at_the_nodes_own_weights_and_applied_to_the_mean():
    models = [make_model() for _ in range(2)]
    optimizers = [sgd(list(model.values())) for model in models]

    def average():
        mean = {name: (models[0][name] + models[1][name]).detach() / 2 for name in models[0]}
        for model in models:
            model.load_state_dict(mean)

    for step in range(8):
        for rank, model in enumerate(models):
            model.zero_grad()
            bowl(model, step, rank).backward()
        if step in (3, 6):
            average()
        for optimizer in optimizers:
            optimizer.step()
    average()
    found = replicas(lambda t: flushed(late(t, sgd, "none", 3, momentum="keep").train(8)))
    torch.testing.assert_close(found.model.state_dict(), models[0].state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("compression", ["balanced", "extreme"])
def test_the_delay_changes_nothing_where_gradients_do_not_depend_on_the_weights(compression, dtype):
    def trained(staleness):
        options = {"loss": slope, "dtype": dtype, "staleness": staleness}
        return replicas(
            lambda t: flushed(local(t, adamw, compression, **options).train(12)), hosts="aab"
        )

    assert digest(trained(1)) == digest(trained(0))


def test_the_step_that_launches_a_sync_waits_for_no_payload():
    has_returned = threading.Event()
    plain_launch = Averaging._launch

    def launch(averaging, sync, *arguments):
        """Rank 1 holds its second payload back until rank 0 has left that step."""
        if (averaging._reducer.transport.rank, sync.step) == (1, 8):
            assert has_returned.wait(30)
        plain_launch(averaging, sync, *arguments)

    def work(transport):
        rank = late(transport).train(8)
        has_returned.set()
        return flushed(rank)

    with mock.patch.object(Averaging, "_launch", launch):
        replicas(work)


def test_what_the_script_writes_while_a_sync_travels_is_kept():
    def trained(shift):
        def work(transport):
            rank = late(transport, sgd, "none", loss=slope, momentum="keep").train(4)
            rank.model["body"].data[3, 5] += shift
            return flushed(rank.train(1))

        return replicas(work).model["body"][3, 5].item()

    assert trained(0.01) - trained(0) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("loaded_at", [3, 4, 5])
def test_weights_that_the_script_loads_are_exactly_those(loaded_at):
    loaded = {name: 50 + weight for name, weight in make_model().state_dict().items()}

    def work(transport):
        rank = late(transport).train(loaded_at)
        rank.model.load_state_dict(loaded)
        rank.group["lr"] = 0
        return flushed(rank.train(6))

    torch.testing.assert_close(replicas(work).model.state_dict(), loaded, rtol=0, atol=0)


def test_a_perturbation_that_is_undone_by_a_copy_does_not_undo_the_sync():
    def work(transport, perturbs):
        rank = late(transport, loss=slope)
        for _ in range(9):
            kept = [weight.detach().clone() for weight in rank.model.values()]
            rank.model["body"].data += 0.01 * (perturbs and rank.steps > 0)
            rank.backward()
            rank.optimizer.synchronize()
            for weight, value in zip(rank.model.values(), kept, strict=True):
                weight.data.copy_(value)
            with rank.optimizer.skip_synchronize():
                rank.optimizer.step()
        return flushed(rank)

    perturbed, plain = (replicas(functools.partial(work, perturbs=p)) for p in (True, False))
    assert digest(perturbed) == digest(plain)


def test_a_node_with_nan_computes_its_next_gradient_at_finite_weights():
    def work(transport):
        rank = late(transport, functools.partial(sgd, momentum=0)).train(3)
        if transport.rank == 1:
            rank.model["body"].data[3, 3] = torch.nan
        return flushed(rank.train(3))

    with pytest.warns(UserWarning, match="At step 4, body held inf or NaN on rank 1"):
        assert replicas(work).model["body"].isfinite().all()


def test_reading_the_weights_before_the_merge_warns():
    (rank, _) = on_ranks(lambda transport: late(transport).train(4))
    with pytest.warns(UserWarning, match=r"between two syncs.*flush\(\)"):
        copy.deepcopy(rank.model.state_dict())
