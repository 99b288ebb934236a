"""Programs in which two optimizers take turns, as a GAN's do.

The loss is linear and the optimizer is plain SGD, so it does not matter when a gradient arrives. In
the end each player must have moved by the sum of the gradients of its own turns, and by no other.
"""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hvd_sparse import ddp
from programs.model import SPIKE
from programs.operations import RANKS, Flush, Printable, Resume, record
from programs.script import TIMEOUT_S

LEARNING_RATE = 0.1
PLAYERS = (0, 1)


@record
class Turn(Printable):
    """One player zeroes its gradients, computes new ones, and steps."""

    player: int = 0
    reaches_other: bool = False  # the other gets a huge gradient, which it never applies
    passes: int = 1  # each of which is reduced
    zeroes_both: bool = False
    set_to_none: bool = True
    skips: bool = False  # the player drops its own gradient too
    weight: float = 1.0  # of the loss


# Backups begin at the first discarded pass, so that must come while nothing is owed.
OPENING = tuple(Turn(player, reaches_other=True, weight=0.0) for player in (0, 1, 0, 1))
# What is unsent or late arrives in these, which are not compressed.
ENDING = (Flush(), *(Turn(player, zeroes_both=True, weight=0.0) for player in PLAYERS), Flush())


@record
class Turns(Printable):
    """A script's settings, and what it does."""

    compression: str = "none"
    staleness: int = 0
    shares_a_wrapper: bool = False  # under DDP; or else each player has its own
    operations: tuple = ()


class Player(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.zeros(64, 80))
        self.bias = nn.Parameter(torch.zeros(40))

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        return sum((torch.randn(p.shape, generator=generator) * p).sum() for p in self.parameters())


class Game(nn.ModuleList):
    def forward(self, turn, seed):
        own = self[turn.player](seed)
        return turn.weight * (
            own + SPIKE * self[1 - turn.player](-seed) if turn.reaches_other else own
        )


def seed_of(index, pass_index, rank):
    return 100 * index + 10 * pass_index + rank


def snapshot(players):
    return {name: weight.numpy().copy() for name, weight in players.state_dict().items()}


def expected(program):
    players = Game(Player() for _ in PLAYERS)
    for index, turn in enumerate(program.operations):
        if isinstance(turn, Turn) and not turn.skips:
            for pass_index in range(turn.passes):
                for rank in range(RANKS):
                    loss = players[turn.player](seed_of(index, pass_index, rank))
                    (turn.weight * loss / RANKS).backward()
    torch.optim.SGD(players.parameters(), LEARNING_RATE).step()
    return snapshot(players)


class TurnsScript:
    """One rank's script. `hvd` is our Horovod front end, or None for DDP."""

    def __init__(self, program, rank, folder, hvd):
        self.program, self.rank, self.folder, self.hvd = program, rank, folder, hvd
        self.build({})

    def build(self, weights):
        program = self.program
        options = {"compression": program.compression, "staleness": program.staleness}
        options |= {"warmup_steps": 0, "momentum": "keep", "timeout": TIMEOUT_S}
        self.model = self.players = Game(Player() for _ in PLAYERS)
        self.players.load_state_dict(weights, strict=False)
        self.optimizers = [torch.optim.SGD(p.parameters(), LEARNING_RATE) for p in self.players]
        if self.hvd:
            self.handles = [
                self.hvd.DistributedOptimizer(optimizer, player.named_parameters(), **options)
                for player, optimizer in zip(self.players, self.optimizers, strict=True)
            ]
        elif program.shares_a_wrapper:
            self.model = DistributedDataParallel(self.players, find_unused_parameters=True)
            self.handles = [ddp.compress(self.model, self.optimizers, **options)]
        else:
            self.model = Game(map(DistributedDataParallel, self.players))
            pairs = zip(self.model, self.optimizers, strict=True)
            self.handles = [ddp.compress(*pair, **options) for pair in pairs]

    def run(self):
        for index, operation in enumerate(self.program.operations):
            self.perform(index, operation)
        for handle in self.handles:
            handle.set_compression("none")
        for operation in ENDING:
            self.perform(0, operation)
        return [snapshot(self.players)]

    def perform(self, index, operation):
        match operation:
            case Turn():
                self.take_turn(index, operation)
            case Flush():
                for handle in self.handles:
                    handle.flush()
            case Resume():
                for number, handle in enumerate(self.handles):
                    handle.save_feedback(self.folder / str(number))
                self.build(self.players.state_dict())
                for number, handle in enumerate(self.handles):
                    handle.load_feedback(self.folder / str(number))

    def take_turn(self, index, turn):
        own, other = self.optimizers[turn.player], self.optimizers[1 - turn.player]
        # Horovod cannot add to a gradient that it has reduced.
        (self.players if turn.zeroes_both or self.hvd else own).zero_grad(turn.set_to_none)
        for optimizer in self.optimizers if self.hvd else ():
            optimizer.set_backward_passes_per_step(turn.passes)
        for pass_index in range(turn.passes):
            self.model(turn, seed_of(index, pass_index, self.rank)).backward()
        if not turn.skips:
            own.step()
        elif self.hvd:
            own.synchronize()
        if self.hvd and turn.reaches_other:
            other.synchronize()


@st.composite
def turns(draw, front_end, compressions, staleness):
    turn = st.builds(
        Turn,
        player=st.sampled_from(PLAYERS),
        reaches_other=st.booleans(),
        passes=st.sampled_from([1, 1, 2]),
        zeroes_both=st.booleans(),
        set_to_none=st.booleans(),
        # With staleness, a script that skips a step drops the late gradient on purpose.
        skips=st.sampled_from([False] * 4 + [not staleness]),
    )
    operation = st.one_of(turn, turn, turn, st.sampled_from([Flush(), Resume()]))
    fewest = draw(st.sampled_from([0] + [8] * 9))
    return Turns(
        compression=draw(st.sampled_from(compressions)),
        staleness=staleness,
        shares_a_wrapper=front_end.reduces_every_pass and draw(st.booleans()),
        operations=(*OPENING, *draw(st.lists(operation, min_size=fewest, max_size=14))),
    )
