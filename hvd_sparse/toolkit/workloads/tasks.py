"""The training jobs of the quality study."""

import gzip
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvd_sparse.toolkit.workloads import models

WORKLOADS = ("transformer", "cnn", "lstm", "large-transformer", "distilgpt2", "resnet18")
IMAGES = Path("/usr/share/datasets/fashion-mnist")  # where Debian puts them
_RISING_SHARE = 0.05  # of the steps, in which the learning rate rises


class Scores(NamedTuple):
    """Of a model, on data that it did not train on."""

    loss: float  # in nats
    accuracy: float | None = None  # in percent


class Task(ABC):
    """A model with its data, optimizer and score.

    The model maps a batch to its loss. A batch is one step's, for all ranks together.
    """

    batch_size: int
    peak_learning_rate: float
    steps = 1000
    clip_norm: float | None = None

    @abstractmethod
    def make_model(self, seed: int) -> nn.Module: ...

    @abstractmethod
    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    @abstractmethod
    def batches(self, seed: int) -> Iterator[Tensor]: ...

    @abstractmethod
    def evaluate(self, model: nn.Module) -> Scores: ...

    def learning_rate(self, step: int, steps: int) -> float:
        rising = min(1.0, (step + 1) / (_RISING_SHARE * steps))
        return self.peak_learning_rate * rising * (1 + math.cos(math.pi * step / steps)) / 2


class TransformerTask(Task):
    """A small transformer that predicts the next byte of Python's source."""

    batch_size = 24
    peak_learning_rate = 3e-3
    clip_norm = 1.0
    context = 64

    def __init__(self) -> None:
        self._training, self._validation = models.load_text()

    def make_model(self, seed: int) -> nn.Module:
        return models.Transformer(2, 128, self.context, seed)

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)

    def batches(self, seed: int) -> Iterator[Tensor]:
        return models.batches(self._training, self.batch_size, self.context, seed)

    def held_out(self) -> list[Tensor]:
        return list(islice(models.batches(self._validation, 64, self.context, seed=0), 24))

    def evaluate(self, model: nn.Module) -> Scores:
        return Scores(float(torch.stack([model(batch) for batch in self.held_out()]).mean()))


class LargeTransformerTask(TransformerTask):
    """The same with 5.6 times the parameters. No recipe was tuned on it."""

    def make_model(self, seed: int) -> nn.Module:
        return models.Transformer(3, 256, self.context, seed)


class _Lstm(nn.Module):
    """A one-layer LSTM that predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(models.VOCABULARY, 64)
        self.lstm = nn.LSTM(64, 192, batch_first=True)
        self.head = nn.Linear(192, models.VOCABULARY)

    def forward(self, sequences: Tensor) -> Tensor:
        logits = self.head(self.lstm(self.embedding(sequences[:, :-1]))[0])
        return functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


class LstmTask(TransformerTask):
    """An LSTM on the transformer's text. No recipe was tuned on it."""

    batch_size = 16
    peak_learning_rate = 1e-2
    context = 32

    def make_model(self, seed: int) -> nn.Module:
        with models.seeded(seed):
            return _Lstm()


class Classifier(nn.Module, ABC):
    """Its examples are a label followed by 28 x 28 pixels."""

    @abstractmethod
    def classify(self, images: Tensor) -> Tensor: ...

    def logits(self, examples: Tensor) -> Tensor:
        return self.classify((examples[:, 1:].view(-1, 1, 28, 28) / 255 - 0.29) / 0.35)

    def forward(self, examples: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(examples), examples[:, 0].long())


class _Cnn(Classifier):
    """Two convolutions and two linear layers."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )

    def classify(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers(images)
        return logits


class CnnTask(Task):
    """A convolutional network that classifies Fashion-MNIST."""

    batch_size = 128
    peak_learning_rate = 0.05
    test_images = 10_000

    def __init__(self, folder: Path) -> None:
        self._training, self._test = (_read_examples(folder, part) for part in ("train", "t10k"))

    def make_model(self, seed: int) -> nn.Module:
        with models.seeded(seed):
            return _Cnn()

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-4)

    def batches(self, seed: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        while True:
            order = torch.randperm(len(self._training), generator=generator)
            for indices in order.split(self.batch_size)[:-1]:
                yield self._training[indices]

    def evaluate(self, model: nn.Module) -> Scores:
        assert isinstance(model, Classifier)
        test = self._test[: self.test_images]
        logits = torch.cat([model.logits(examples) for examples in test.split(250)])
        labels = test[:, 0].long()
        accuracy = 100 * float((logits.argmax(1) == labels).double().mean())
        return Scores(float(functional.cross_entropy(logits, labels)), accuracy)


def make_task(name: str, images: Path = IMAGES) -> Task:
    """Return the task of one of `WORKLOADS`. `images` is the folder with Fashion-MNIST."""
    of_text = {
        "transformer": TransformerTask,
        "large-transformer": LargeTransformerTask,
        "lstm": LstmTask,
    }
    if name in of_text:
        return of_text[name]()
    if name == "cnn":
        return CnnTask(images)
    from hvd_sparse.toolkit.workloads import pretrained  # Late, since it needs transformers.

    try:
        return pretrained.ResNetTask(images) if name == "resnet18" else pretrained.Gpt2Task()
    except OSError as error:
        raise ValueError(
            f"cannot load {name} from the Hugging Face Hub. Run this once where the Hub can be"
            f" reached, or set HF_HOME to a cache that has it. The Hub's client says: {error}"
        ) from None


def _read_examples(folder: Path, part: str) -> Tensor:
    """Return a row for each image, which holds its label and then its pixels."""

    def read(name: str, header_bytes: int) -> Tensor:
        try:
            content = gzip.decompress((folder / name).read_bytes())
        except (OSError, EOFError) as error:
            raise ValueError(
                f"cannot read {folder / name}: {error}. Give --data a folder with Fashion-MNIST's"
                " four .gz files, or install Debian's dataset-fashion-mnist."
            ) from None
        return torch.frombuffer(bytearray(content), dtype=torch.uint8)[header_bytes:]

    labels = read(f"{part}-labels-idx1-ubyte.gz", 8)
    images = read(f"{part}-images-idx3-ubyte.gz", 16)
    return torch.cat([labels.unsqueeze(1), images.view(len(labels), -1)], dim=1)
