"""A small model, its loop, and two references to hold `DistributedOptimizer` against."""

import contextlib
import functools
import warnings

import horovod.torch as horovod
import ranks
import torch
from torch import nn

import hvd_sparse
import hvd_sparse.torch as hvd

WIDTH = 96  # so a weight is compressed, and its last chunk is short
STEPS = 4
SPEC = "topk:0.05"  # most of a gradient waits in the residual, so a mishandled one shows

sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
adam = functools.partial(torch.optim.Adam, lr=1e-3)


def mlp(layers=5, width=WIDTH):
    """`model[i][0]` is a linear layer."""
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks)


def seeded(make_model=mlp):
    torch.manual_seed(0)
    return make_model()


def batch(step, shape=(8, WIDTH)):
    """Each rank has its own."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * hvd.rank() + step))


def loss_of(model, step):
    inputs = batch(step).to(next(model.parameters()).dtype)
    return (model(inputs) - inputs).float().square().sum(1).mean()


def loop(model, optimizer, steps=range(STEPS), loss_of=loss_of):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def ours(optimizer, model, compression=SPEC, **options):
    """With no recipe, unless the options ask for one."""
    options = {"momentum": "keep", "warmup_steps": 0, **options}
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, **options)


def stock(optimizer, model, **options):
    return horovod.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def wrapped(**options):
    model = seeded()
    return model, ours(sgd(model.parameters()), model, **options)


class ByHand:
    """What should happen, with no hook and no bucket: one bare op for each gradient."""

    dense = False  # goes through Horovod, and leaves the residuals alone
    warming_up = False  # goes through the bare op, uncompressed
    skips = unapplied = has_discarded = False
    applied = latest = ()  # the inputs that the ops have had, as pairs with their parameters

    def synchronize(self):
        if self.unapplied:
            self.roll_back()
        self.latest = ()
        parameters = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        self.ops = {p: self.ops.get(p) or self.new_op(p) for p in parameters}
        waits = [self.start(p) for p in parameters]
        for parameter, wait in zip(parameters, waits, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(wait())
        if not all(p.grad.isfinite().all() for p in parameters):
            self.ops.clear()
            self.applied, self.latest = (), None
        self.unapplied = True

    def roll_back(self):
        """New ops get the applied inputs again. The first discard drops those too."""
        self.ops.clear()
        self.applied = self.applied if self.has_discarded else ()
        self.has_discarded |= self.latest is not None
        for parameter, gradient in self.applied:
            self.ops[parameter] = self.ops.get(parameter) or self.new_op(parameter)
            self.ops[parameter].start(gradient).wait()

    def name_of(self, parameter):
        return f"by_hand.{self.numbers.setdefault(parameter, len(self.numbers))}"

    def new_op(self, parameter):
        is_exact = parameter.dim() < 2 or parameter.numel() < 4096 or parameter in self.exact
        spec = "none" if is_exact else self.spec
        return hvd_sparse.CompressedAllreduce(spec, name=self.name_of(parameter), **self.options)

    def start(self, parameter):
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if self.warming_up:
            name = f"{self.name_of(parameter)}.exact"
            exact = hvd_sparse.CompressedAllreduce("none", name=name, **self.options)
            return exact.start(gradient).wait
        if not self.dense:
            self.latest += ((parameter, gradient.detach().clone()),)
            return self.ops[parameter].start(gradient).wait
        handle = hvd.allreduce_async(gradient, name=self.name_of(parameter), **self.options)
        return functools.partial(hvd.synchronize, handle)

    @contextlib.contextmanager
    def skip_synchronize(self):
        self.skips = True
        yield
        self.skips = False

    def step(self, *args, **kwargs):
        if not self.skips:
            self.synchronize()
        self.applied += self.latest or ()
        self.unapplied, self.latest = False, ()
        return super().step(*args, **kwargs)


def by_hand(optimizer, model, compression=SPEC, op=hvd.Average, **options):
    """Options that must not change the result are ignored."""
    optimizer.__class__ = type("ByHand", (ByHand, type(optimizer)), {})
    optimizer.spec, optimizer.ops, optimizer.numbers, optimizer.exact = compression, {}, {}, set()
    optimizer.options = {
        "op": op,
        "process_set": options.get("process_set", hvd.global_process_set),
    }
    return optimizer


def trained(wrap, train=loop, make_model=mlp, make_optimizer=sgd, **options):
    model = seeded(make_model)
    before = ranks.digest(model.parameters())
    train(model, wrap(make_optimizer(model.parameters()), model, **options))
    assert ranks.digest(model.parameters()) != before, "nothing was trained"
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    return model


def assert_equal(model, expected, process_set=hvd.global_process_set):
    """Ends with the comparison of the replicas."""
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    ranks.assert_identical(model.parameters(), process_set)


def assert_close(model, expected):
    """To float rounding. Ends with the comparison of the replicas."""
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)
    ranks.assert_identical(model.parameters())


def check(train=loop, *, reference=None, **options):
    """Trains compressed, and expects the bits that `reference` gives by hand."""
    model = trained(ours, train, **options)
    expected = trained(by_hand, reference or train, **options)
    assert_equal(model, expected, options.get("process_set", hvd.global_process_set))


def check_against_stock(train=loop, compression=None, **options):
    """Both wrappers get `compression`. Without one, ours gets the spec "none"."""
    model = trained(ours, train, compression=compression or "none", **options)
    expected = trained(stock, train, compression=compression or hvd.Compression.none, **options)
    assert_close(model, expected)


def check_both(train=loop, **options):
    check(train, **options)
    check_against_stock(train, **options)


def count_warnings(caught, words):
    return sum(words in str(warning.message) for warning in caught)


@contextlib.contextmanager
def all_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
