"""What `broadcast_optimizer_state` leaves in `.grad` when the optimizer has no state yet."""

import horovod.torch as horovod
import ranks
import torch
from small_loops import Slopes, adamw, assert_applied, sgd, start, wrap

import hvd_sparse.torch as hvd


@ranks.variants(globals(), wrapped=(True, False), optimizer=("adamw", "sgd"))
def a_fresh_broadcast_leaves_horovods_zeros(wrapped, optimizer):
    def gradients_after(front_end):
        model = Slopes()
        model.bias.requires_grad_(False)
        fresh = {"adamw": adamw, "sgd": sgd}[optimizer](model.parameters())
        if wrapped:
            fresh = front_end.DistributedOptimizer(fresh, model.named_parameters())
        front_end.broadcast_optimizer_state(fresh, 0)
        return {name: weight.grad for name, weight in model.named_parameters()}

    expected = gradients_after(horovod)
    assert expected["bias"] is None
    assert not expected["first"].any()
    torch.testing.assert_close(gradients_after(hvd), expected)


def case_a_loop_may_count_on_those_zeros():
    model, optimizer = start()
    hvd.broadcast_optimizer_state(optimizer, 0)
    weights = list(model.parameters())
    for step in range(2):
        gradients = torch.autograd.grad(model(step), weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad.add_(gradient)
        optimizer.step()
        model.zero_grad(set_to_none=False)
    assert_applied(model, range(2))


def case_a_fresh_broadcast_keeps_the_scripts_own_gradient_tensors():
    model = Slopes()
    own = model.first.grad = torch.zeros_like(model.first)
    hvd.broadcast_optimizer_state(wrap(adamw(model.parameters()), model), 0)
    assert model.first.grad is own
