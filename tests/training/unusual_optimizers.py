"""Plain SGD, in the forms of optimizers that keep a copy of the weights."""

import torch

LEARNING_RATE = 0.01


class _Sgd(torch.optim.Optimizer):
    def __init__(self, parameters, lr=LEARNING_RATE):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.update(weight, -group["lr"] * weight.grad.float())
        return loss


class Masters(_Sgd):
    """It writes out float32 masters from its state."""

    def update(self, weight, change):
        state = self.state[weight]
        state["master"] = state.get("master", weight.float()) + change
        weight.copy_(state["master"])


class MastersInAList(_Sgd):
    def __init__(self, parameters):
        super().__init__(weights := list(parameters))
        self.weights, self.masters = weights, [weight.detach().float() for weight in weights]

    def update(self, weight, change):
        place = [weight is other for other in self.weights].index(True)
        weight.copy_(self.masters[place].add_(change))


class Anchored(_Sgd):
    """As in dual averaging, the weights are the first ones plus a sum."""

    def update(self, weight, change):
        state = self.state[weight]
        anchor = state.setdefault("anchor", weight.clone())
        weight.copy_(anchor + state.setdefault("sum", torch.zeros_like(weight)).add_(change))


class TwoIterates(_Sgd):
    """As a schedule-free optimizer does, it swaps another iterate in for an evaluation."""

    def update(self, weight, change):
        self.state[weight].setdefault("other", weight.clone()).add_(change, alpha=1.02)
        weight.add_(change)

    @torch.no_grad()
    def eval(self):
        for weight, state in self.state.items():
            weight.copy_(state["other"])


class HiddenMasters(_Sgd):
    """Its copies are flat arrays, which nothing could recognize."""

    def update(self, weight, change):
        master = self.state[weight].setdefault("array", weight.numpy().flatten())
        master += change.numpy().ravel()
        weight.copy_(torch.from_numpy(master).view_as(weight))


OPTIMIZERS = {
    "masters in the state": (Masters, torch.bfloat16),
    "masters of the same type": (Masters, torch.float32),
    "masters in a list": (MastersInAList, torch.bfloat16),
    "an anchor": (Anchored, torch.float32),
    "two iterates": (TwoIterates, torch.float32),
}
