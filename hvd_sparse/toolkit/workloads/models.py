"""A byte-level transformer, and real text to train it on that every Python has."""

import contextlib
import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
HEAD_WIDTH = 32
_VALIDATION_EVERY = 10  # files
_LEAST_TEXT_BYTES = 100_000


class _Block(nn.Module):
    """A pre-norm transformer layer with causal attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.query_key_value(self.attention_norm(hidden)).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.feed_forward(hidden)
        return output


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


class Transformer(nn.Module):
    """Predicts each next byte. Models of one size start with the same weights, on every rank."""

    def __init__(self, layers: int, width: int, context: int, seed: int = 0) -> None:
        super().__init__()
        with seeded(seed):
            self.embedding = nn.Parameter(torch.randn(VOCABULARY, width) * width**-0.5)
            self.position = nn.Parameter(torch.randn(context, width) * width**-0.5)
            self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
            self.norm = nn.LayerNorm(width)

    def forward(self, sequences: Tensor) -> Tensor:
        """The mean loss in nats a byte, over sequences of `context` + 1 bytes."""
        hidden = functional.embedding(sequences[:, :-1], self.embedding) + self.position
        logits = functional.linear(self.norm(self.blocks(hidden)), self.embedding)
        return functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


class SmallTensors(nn.Module):
    """The same task with 1,000 tiny tensors, which show what each tensor costs."""

    def __init__(self) -> None:
        super().__init__()
        with seeded(0):
            self.embedding = nn.Embedding(VOCABULARY, 8)
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(499))
            self.head = nn.Linear(8, VOCABULARY, bias=False)

    def forward(self, sequences: Tensor) -> Tensor:
        hidden = self.embedding(sequences[:, :-1].flatten())
        for layer in self.layers:
            hidden = torch.add(hidden, layer(hidden).tanh(), alpha=0.01)
        return functional.cross_entropy(self.head(hidden), sequences[:, 1:].flatten())


class OneMatrix(nn.Module):
    """The same task with one matrix: large enough to compress, and next to free to compute."""

    def __init__(self) -> None:
        super().__init__()
        with seeded(0):
            self.logits = nn.Parameter(torch.randn(VOCABULARY, VOCABULARY) * VOCABULARY**-0.5)

    def forward(self, sequences: Tensor) -> Tensor:
        logits = functional.embedding(sequences[:, :-1].flatten(), self.logits)
        return functional.cross_entropy(logits, sequences[:, 1:].flatten())


def count_parameters(model: nn.Module) -> int:
    """Return the number of values that are trained."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


@functools.cache
def load_text() -> tuple[Tensor, Tensor]:
    """Return the standard library's source, as training and validation bytes of different files."""
    directory = Path(sysconfig.get_path("stdlib"))
    training = bytearray()
    validation = bytearray()
    for index, path in enumerate(sorted(directory.glob("*.py"))):
        (training if index % _VALIDATION_EVERY else validation).extend(path.read_bytes())
    if min(len(training), len(validation)) < _LEAST_TEXT_BYTES:
        raise FileNotFoundError(
            f"{directory} holds too little source to train on; "
            "use a Python whose standard library comes with its .py files"
        )
    return (
        torch.frombuffer(training, dtype=torch.uint8),
        torch.frombuffer(validation, dtype=torch.uint8),
    )


def batches(text: Tensor, size: int, context: int, seed: int) -> Iterator[Tensor]:
    """Yield batches of random passages, without end."""
    generator = torch.Generator().manual_seed(seed)
    passages = text.unfold(0, context + 1, 1)
    while True:
        yield passages[torch.randint(len(passages), (size,), generator=generator)].long()
