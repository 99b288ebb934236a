"""Several optimizers at once, and reductions that no step uses."""

import functools

import torch
from training import (
    SPEC,
    STEPS,
    assert_equal,
    batch,
    by_hand,
    check,
    loop,
    loss_of,
    mlp,
    ours,
    seeded,
    sgd,
    wrapped,
)

import hvd_sparse.torch as hvd


def two_halves():
    """Whose parameters have the same names."""
    return torch.nn.Sequential(mlp(3), mlp(3))


def case_two_optimizers_with_equal_names():
    def train(wrap):
        model = seeded(two_halves)
        pairs = zip(model, (SPEC, "quant:2"), strict=True)
        optimizers = [wrap(sgd(half.parameters()), half, spec) for half, spec in pairs]
        for step in range(STEPS):
            model.zero_grad()
            loss_of(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model

    assert_equal(train(ours), train(by_hand))


def train_gan(wrap, spec, *, freezes=False):
    model = generator, critic = seeded(two_halves)
    for_generator, for_critic = (wrap(sgd(half.parameters()), half, spec) for half in model)
    for step in range(6):
        for_critic.zero_grad()
        fake = generator(batch(step))
        (critic(fake.detach()).sum() - critic(batch(step + 50)).sum()).div(50).backward()
        for_critic.step()

        for_generator.zero_grad()
        critic.requires_grad_(not freezes)
        critic(fake).sum().div(-50).backward()
        critic.requires_grad_(True)
        for_generator.step()
        if not freezes:
            for_critic.synchronize()
    return model


def case_a_critic_keeps_what_its_own_turns_left_unsent():
    for spec in (SPEC, "quant:4"):
        assert_equal(train_gan(ours, spec), train_gan(by_hand, spec))


def case_gan_that_freezes_its_critic_keeps_the_feedback():
    assert_equal(*(train_gan(wrap, SPEC, freezes=True) for wrap in (ours, by_hand)))


def case_discarded_gradients_never_reach_the_weights():
    """A huge gradient is discarded in some way. The steps that follow have nothing to apply."""

    def by_optimizer(_, optimizer):
        optimizer.zero_grad()

    def by_model(model, _):
        model.zero_grad()

    def step_anyway(zero, model, optimizer):
        zero(model, optimizer)
        optimizer.step()

    def skip_anyway(zero, model, optimizer):
        zero(model, optimizer)
        with optimizer.skip_synchronize():
            optimizer.step()

    ways = [by_optimizer, by_model]
    ways += [functools.partial(how, zero) for how in (step_anyway, skip_anyway) for zero in ways]
    for discard in ways:
        model, optimizer = wrapped()
        (1e6 * loss_of(model, 0)).backward()
        optimizer.synchronize()
        discard(model, optimizer)
        loop(model, optimizer, range(2), lambda *both: 0 * loss_of(*both))
        assert_equal(model, seeded())


def case_rare_discards_are_rolled_back():
    def train(model, optimizer):
        for first in range(0, 12, 3):
            loop(model, optimizer, range(first, first + 3))
            optimizer.zero_grad()
            loss_of(model, 99).backward()
            optimizer.synchronize()

    check(train)


def case_a_rank_without_backward_after_a_discard():
    def train(model, optimizer):
        loss_of(model, 0).backward()
        optimizer.synchronize()
        model.zero_grad()
        if hvd.rank() == 0:
            loss_of(model, 1).backward()
        optimizer.step()

    check(train)
