"""Optimizers that update only the positions that a sparse method delivered, as StellaTrain's do.

A position is received if its reduced gradient is not zero. Any other keeps its weight and its
moments: no decay, and no step along an old momentum.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hvd_sparse import _native
from hvd_sparse.allreduce.cpp_schedule import threads
from hvd_sparse.environment import chosen_isa

__all__ = ["SparseAdamW", "SparseSGD"]

_Group = dict[str, Any]
_UNSUPPORTED = ("amsgrad", "maximize", "dampening", "fused", "capturable", "differentiable")


class _Rule(NamedTuple):
    """One parameter's factors for one step, as in csrc/op/update.h."""

    rate: float
    weight_decay: float
    first_memory: float
    first_gain: float = 1.0
    second_memory: float = 0.0
    second_gain: float = 0.0
    root_correction: float = 1.0
    epsilon: float = 0.0
    nesterov: bool = False


def _is_native(arrays: Sequence[Tensor]) -> bool:
    return all(
        array.is_cpu and array.dtype == torch.float32 and array.is_contiguous() for array in arrays
    )


class SparseOptimizer(torch.optim.Optimizer, ABC):
    """An optimizer that leaves alone every position whose gradient is zero."""

    @abstractmethod
    def _advance(self, parameter: Tensor, group: _Group) -> tuple[_Rule, list[Tensor]]:
        """Counts the step, and returns its rule and the arrays to update: weights, then moments."""

    @abstractmethod
    def _stepped(self, rule: _Rule, gradient: Tensor, arrays: list[Tensor]) -> list[Tensor]:
        """Returns what the arrays would be if every position were updated."""

    @torch.no_grad()
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if option := next((name for name in _UNSUPPORTED if group.get(name)), None):
                raise ValueError(
                    f"{type(self).__name__} has no {option}. Leave it out of the parameter group,"
                    " or use torch's own optimizer."
                )
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._apply(parameter.grad.to_dense(), *self._advance(parameter, group))
        return loss

    def _apply(self, gradient: Tensor, rule: _Rule, arrays: list[Tensor]) -> None:
        if _is_native([gradient, *arrays]):
            values, *capsules = (to_dlpack(array) for array in (gradient.detach(), *arrays))
            _native.update_from(
                values, _native.UpdateRule(*rule), capsules, chosen_isa(), threads()
            )
            torch.autograd.graph.increment_version(arrays[0])
            return
        if gradient.is_complex():
            raise TypeError(f"{type(self).__name__} takes no complex parameters. Use torch's own.")
        is_received = gradient != 0
        for array, stepped in zip(arrays, self._stepped(rule, gradient, arrays), strict=True):
            torch.where(is_received, stepped, array, out=array)


class SparseSGD(SparseOptimizer, torch.optim.SGD):
    """A `torch.optim.SGD` that updates only the positions whose reduced gradient is not zero.

    It is meant for sparse methods such as `topk`. Every other position keeps its weight and its
    momentum, and gets no weight decay. That makes it a different optimizer, so compare its loss
    with SGD's. It has the same `state_dict()` and the same recipe as SGD. Use it on every rank.

    Args:
        params: The parameters, or parameter groups, to optimize.
        lr: The learning rate.
        momentum: The momentum factor.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Whether to use Nesterov momentum.

    Raises:
        ValueError: `torch.optim.SGD` rejects an argument.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        *,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        torch.optim.SGD.__init__(
            self, params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step at the positions whose gradient is not zero. Every rank calls it.

        Args:
            closure: An optional function that evaluates the model again and returns the loss.

        Returns:
            The closure's loss, or None without a closure.

        Raises:
            ValueError: A parameter group sets `dampening`, `maximize`, `fused` or `differentiable`.
            TypeError: A parameter is complex.
        """
        return self._step(closure)

    def _advance(self, parameter: Tensor, group: _Group) -> tuple[_Rule, list[Tensor]]:
        arrays = [parameter.detach()]
        momentum = float(group["momentum"])
        if momentum:
            state = self.state[parameter]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            arrays.append(state["momentum_buffer"])
        rate = float(group["lr"])
        decay = float(group["weight_decay"])
        return _Rule(rate, decay, momentum, nesterov=bool(group["nesterov"])), arrays

    def _stepped(self, rule: _Rule, gradient: Tensor, arrays: list[Tensor]) -> list[Tensor]:
        weights, *momenta = arrays
        direction = gradient + rule.weight_decay * weights
        if momenta:
            momenta = [momenta[0] * rule.first_memory + direction]
            direction = direction + rule.first_memory * momenta[0] if rule.nesterov else momenta[0]
        return [weights - rule.rate * direction, *momenta]


class SparseAdamW(SparseOptimizer, torch.optim.AdamW):
    """A `torch.optim.AdamW` that updates only the positions whose reduced gradient is not zero.

    It is meant for sparse methods such as `topk`. Every other position keeps its weight and its
    moments, and gets no weight decay. That makes it a different optimizer, so compare its loss with
    AdamW's. It has the same `state_dict()` and the same recipe as AdamW. Use it on every rank.

    As in `torch.optim.SparseAdam`, the bias correction counts the parameter's steps, and not each
    position's.

    Args:
        params: The parameters, or parameter groups, to optimize.
        lr: The learning rate.
        betas: The decay factors of the first and the second moment.
        eps: A term that is added to the denominator, for numerical stability.
        weight_decay: The decoupled weight decay.

    Raises:
        ValueError: `torch.optim.AdamW` rejects an argument.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        torch.optim.AdamW.__init__(self, params, lr, betas, eps, weight_decay)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step at the positions whose gradient is not zero. Every rank calls it.

        Args:
            closure: An optional function that evaluates the model again and returns the loss.

        Returns:
            The closure's loss, or None without a closure.

        Raises:
            ValueError: A parameter group sets `amsgrad`, `maximize`, `fused`, `capturable` or
                `differentiable`.
            TypeError: A parameter is complex.
        """
        return self._step(closure)

    def _advance(self, parameter: Tensor, group: _Group) -> tuple[_Rule, list[Tensor]]:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in range(2))
        steps = float(state["step"].add_(1))
        rate = float(group["lr"])
        beta1, beta2 = map(float, group["betas"])
        rule = _Rule(
            rate=rate / (1 - beta1**steps),
            weight_decay=rate * group["weight_decay"],
            first_memory=beta1,
            first_gain=1 - beta1,
            second_memory=beta2,
            second_gain=1 - beta2,
            root_correction=1 / math.sqrt(1 - beta2**steps),
            epsilon=group["eps"],
        )
        return rule, [parameter.detach(), state["exp_avg"], state["exp_avg_sq"]]

    def _stepped(self, rule: _Rule, gradient: Tensor, arrays: list[Tensor]) -> list[Tensor]:
        weights, first, second = arrays
        first = first * rule.first_memory + rule.first_gain * gradient
        second = second * rule.second_memory + rule.second_gain * gradient * gradient
        direction = first / (second.sqrt() * rule.root_correction + rule.epsilon)
        return [weights * (1 - rule.weight_decay) - rule.rate * direction, first, second]
