"""Counts the steps between two syncs, so that all nodes count alike."""

from dataclasses import dataclass, field


@dataclass
class Interval:
    """The steps since the last sync. One that this node has skipped counts too."""

    first_step: int = 0
    steps: int = 0
    stepped: set[int] = field(default_factory=set)  # the optimizers that have had this step's turn
    # Backward passes that no step has used: since the last step, and before each of the last two.
    dropped: int = 0
    dropped_before: list[int] = field(default_factory=list)

    @property
    def step(self) -> int:
        """The optimizer's steps since training began."""
        return self.first_step + self.steps

    @property
    def knows_habit(self) -> bool:
        return len(self.dropped_before) == 2

    def note_turn(self, optimizer_index: int, optimizers: int) -> None:
        """A step is over when each optimizer has had its turn, or when one has its next."""
        if is_next_turn := optimizer_index in self.stepped:
            self.stepped.clear()
        self.stepped.add(optimizer_index)
        if have_all := len(self.stepped) == optimizers:
            self.stepped.clear()
        if have_all or is_next_turn:
            self.steps += 1
            self.dropped, self.dropped_before = 0, [*self.dropped_before[-1:], self.dropped]

    def note_dropped_pass(self, *, is_finite: bool) -> None:
        """Counts it as a skipped step, unless the script drops one in every step, as SAM does."""
        self.dropped += 1
        habit = min(self.dropped_before) if self.knows_habit else 0
        if self.dropped > habit and (self.knows_habit or not is_finite):
            self.steps += 1
            self.dropped, self.stepped = 0, set()

    def end(self) -> None:
        self.first_step, self.steps, self.stepped = self.step, 0, set()
