"""A save belongs to one step: it is made between two, and resumes beside that step's optimizer."""

import pytest
import torch
from inprocess import on_ranks
from saves import files_in
from trainee import Ledger, Trainee, assert_same_sum

import hvd_sparse.torch as hvd
from hvd_sparse import FeedbackError

pytestmark = pytest.mark.filterwarnings("error:load_feedback")


def test_a_save_between_synchronize_and_step_leaves_the_earlier_one(tmp_path):
    def run(transport):
        trainee = Trainee(transport=transport)
        trainee.train(range(2))
        trainee.optimizer.save_feedback(tmp_path)
        before = files_in(tmp_path)
        trainee.backward(2)
        trainee.optimizer.synchronize()
        with pytest.raises(FeedbackError, match=r"Save after step\(\), or after zero_grad\(\)"):
            trainee.optimizer.save_feedback(tmp_path)
        assert files_in(tmp_path) == before

    on_ranks(run, "ab")


def test_a_save_may_follow_a_step_that_the_scaler_skipped(tmp_path):
    def run(transport):
        trainee, scaler = Trainee(transport=transport), torch.amp.GradScaler("cpu")
        trainee.train(range(2))
        before = trainee.digest()
        trainee.optimizer.zero_grad()
        scaler.scale(sum(w.sum() for w in trainee.model.parameters()) * torch.inf).backward()
        scaler.step(trainee.optimizer)
        assert trainee.digest() == before
        trainee.optimizer.save_feedback(tmp_path)

    on_ranks(run, "ab")
    assert len(files_in(tmp_path)) == 3


def test_a_critic_may_save_while_it_holds_the_gradients_of_its_rivals_turn(tmp_path):
    def run(transport):
        critic = Trainee(transport=transport)
        for turn in range(2):
            critic.train([turn])
            critic.backward(turn)
            critic.optimizer.synchronize()
        critic.optimizer.save_feedback(tmp_path)

    on_ranks(run, "ab")
    assert len(files_in(tmp_path)) == 3


@pytest.fixture(scope="module")
def torn(tmp_path_factory):
    """Holds the optimizer of steps 2 and 4, and the feedback of step 4."""
    folder = tmp_path_factory.mktemp("torn")

    def run(transport):
        trainee = Trainee(transport=transport)
        for last in (2, 4):
            trainee.train(range(last - 2, last))
            trainee.save_state(folder / f"{last}-{transport.rank}.pt")
        trainee.optimizer.save_feedback(folder)

    on_ranks(run, "ab")
    return folder


def resumed(folder, *loads, steps_before=0):
    def run(transport):
        trainee = Trainee(transport=transport)
        trainee.train(range(steps_before))
        for load in loads:
            if load == "feedback":
                trainee.optimizer.load_feedback(folder)
            else:
                trainee.load_state(folder / f"{load}-{transport.rank}.pt")
        trainee.train([4])
        return trainee.digest()

    [digest] = set(on_ranks(run, "ab"))
    return digest


@pytest.mark.parametrize("loads", [(2, "feedback"), ("feedback", 2)])
def test_feedback_of_another_step_is_dropped_with_a_warning(torn, loads):
    with pytest.warns(UserWarning, match="optimizer's step 4, but the optimizer is at step 2"):
        assert resumed(torn, *loads) == resumed(torn, 2)


def test_feedback_of_the_same_step_or_beside_a_fresh_optimizer_is_used(torn):
    exact = resumed(torn, 4, "feedback")
    assert resumed(torn, "feedback", 4, steps_before=3) == exact != resumed(torn, 4)
    assert resumed(torn, "feedback") != resumed(torn)


@pytest.mark.parametrize("hosts", ["a", "ab", "abcde"])
def test_an_average_delivers_what_it_owed_on_any_number_of_ranks(tmp_path, hosts):
    def save(transport):
        ledger = Ledger({"w": (96, 128)}, transport)
        fed = ledger.feed(transport.rank, transport.size, range(2))
        ledger.optimizer.save_feedback(tmp_path)
        return ledger.owed(fed)["w"]

    def resume(transport):
        weight = torch.nn.Parameter(torch.zeros(96, 128))
        sgd = torch.optim.SGD([weight], lr=1)
        optimizer = hvd.DistributedOptimizer(sgd, [("w", weight)], "none", process_set=transport)
        optimizer.load_feedback(tmp_path)
        (0 * weight).sum().backward()
        optimizer.step()
        return -weight.detach()

    owed_sum = on_ranks(save, "abc")[0]
    assert_same_sum(on_ranks(resume, hosts)[0], owed_sum / 3)
