"""Counts the steps between two syncs, so that all nodes count alike."""

from dataclasses import dataclass, field


@dataclass
class Interval:
    """The steps since the last sync. One that this node has skipped counts too."""

    first_step: int = 0
    steps: int = 0
    stepped: set[int] = field(default_factory=set)  # the optimizers that have had this step's turn

    @property
    def step(self) -> int:
        """The optimizer's steps since training began."""
        return self.first_step + self.steps

    def note_turn(self, optimizer_index: int, optimizers: int) -> None:
        """A step is over when each optimizer has had its turn, or when one has its next."""
        if is_next_turn := optimizer_index in self.stepped:
            self.stepped.clear()
        self.stepped.add(optimizer_index)
        if have_all := len(self.stepped) == optimizers:
            self.stepped.clear()
        self.steps += have_all or is_next_turn

    def note_skipped_step(self) -> None:
        self.steps, self.stepped = self.steps + 1, set()

    def end(self) -> None:
        self.first_step, self.steps, self.stepped = self.step, 0, set()
