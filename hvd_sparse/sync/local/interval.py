"""Counts the steps between two syncs, so that all nodes count alike."""

from dataclasses import dataclass, field


@dataclass
class Interval:
    """Counts the steps since the last sync, including any that this node has skipped."""

    first_step: int = 0
    steps: int = 0
    stepped: set[int] = field(default_factory=set)  # the optimizers that are done with this step

    @property
    def step(self) -> int:
        """The number of steps since training began."""
        return self.first_step + self.steps

    def note_turn(self, optimizer_index: int, optimizers: int) -> None:
        """Notes an optimizer's turn. A step ends when all have had one, or one has a second."""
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
