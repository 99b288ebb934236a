"""Where a recipe meets Horovod, GradScaler or torch.compile. tests/training has the rest."""

import functools

import horovod.torch as horovod
import internals
import ranks
from join_cases import evened, uneven
from model_cases import compiled_steps
from optimizer_cases import closure_for
from scaler_cases import plain_order, scaled, synchronized_only
from training import SPEC, adam, assert_equal, by_hand, loop, mlp, ours, seeded, trained

import hvd_sparse.torch as hvd
from hvd_sparse.codecs.recipes import Recipe

with_a_recipe = internals.use_recipes(lambda spec: Recipe() if spec.lossless else Recipe(0.5, 0.9))


def capped_by_hand(optimizer, model):
    def cap(*_):
        optimizer.param_groups[0]["betas"] = 0.9 if optimizer.dense else 0.5, 0.999

    optimizer.register_step_pre_hook(cap)
    return by_hand(optimizer, model, f"{SPEC},decay=0.9")


@with_a_recipe
def check_recipe(train, reference, make_optimizer=adam):
    model = trained(ours, train, mlp, make_optimizer, momentum="auto")
    assert_equal(model, trained(capped_by_hand, reference, mlp, make_optimizer))


def case_recipe_rests_while_ranks_have_joined():
    check_recipe(uneven(hvd.join), evened)


def case_recipe_with_a_scaler_and_a_fused_optimizer():
    fused = functools.partial(adam, fused=True)
    check_recipe(scaled(plain_order), scaled(synchronized_only), fused)


@with_a_recipe
def case_recipe_in_a_compiled_step():
    options = {"make_model": lambda: mlp(2), "momentum": "auto"}
    assert_equal(*(trained(ours, train, **options) for train in (compiled_steps, loop)))


@with_a_recipe
def case_recipe_after_a_resume_on_rank_zero_with_closures():
    """Only the agreement, inside the closure, tells the others that the warm-up is over."""
    for spec in (SPEC, f"{SPEC},nesterov=0.9"):
        options = {"compression": spec, "momentum": "auto", "warmup_steps": 2}
        model = seeded()
        first = ours(adam(model.parameters()), model, **options)
        loop(model, first, range(3))
        state = first.state_dict()
        del first
        second = ours(adam(model.parameters()), model, **options)
        if hvd.rank() == 0:
            second.load_state_dict(state)
        horovod.broadcast_optimizer_state(second, 0)
        for step in range(3, 5):
            second.step(closure_for(model, second, step))
        ranks.assert_identical(model.parameters())


def case_set_compression_to_horovods_compressor_and_back():
    def train(model, optimizer):
        for index, compression in enumerate([SPEC, hvd.Compression.fp16, "quant:2", "none"]):
            optimizer.set_compression(compression)
            loop(model, optimizer, range(2 * index, 2 * index + 2))

    ranks.assert_identical(trained(ours, train).parameters())
