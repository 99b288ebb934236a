"""Fine-tuning jobs of the quality study, cut down for a CPU. No recipe was tuned on them."""

import copy
import functools
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from hvd_sparse.toolkit.workloads import models
from hvd_sparse.toolkit.workloads.tasks import Classifier, CnnTask, Scores, Task

try:
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ModuleNotFoundError as error:
    raise ValueError(
        f"{error}. The pretrained workloads need an extra: pip install '.[transformers]'"
    ) from None

_STEPS = 200
_LEARNING_RATE = 1e-4
_TRAINED_BLOCKS = 2
_PREDICTED_TOKENS = 8192  # all 50,257 would cost more than the trained blocks do
_IGNORED = -100
_IMAGE_SIDE = 48


class _UpperBlocks(nn.Module):
    """GPT-2 above its frozen blocks. A position holds their output, and then its label."""

    def __init__(self, gpt: Any, head: Tensor) -> None:
        super().__init__()
        self.blocks = copy.deepcopy(gpt.h[-_TRAINED_BLOCKS:])
        self.norm = copy.deepcopy(gpt.ln_f)
        self._head = head

    def forward(self, positions: Tensor) -> Tensor:
        hidden = positions[..., :-1].contiguous()
        for block in self.blocks:
            hidden = block(hidden)
        logits = functional.linear(self.norm(hidden), self._head).flatten(0, 1)
        labels = positions[..., -1].flatten().long()
        return functional.cross_entropy(logits, labels, ignore_index=_IGNORED)


class Gpt2Task(Task):
    """Fine-tunes distilgpt2's upper blocks on Python's source, without dropout."""

    model_name = "distilbert/distilgpt2"
    batch_size = 8
    context = 32
    steps = _STEPS
    peak_learning_rate = _LEARNING_RATE
    clip_norm = 1.0

    def __init__(self) -> None:
        tokenizer = AutoTokenizer.from_pretrained(self.model_name)
        self._gpt = AutoModelForCausalLM.from_pretrained(self.model_name).eval().transformer
        self._training, self._validation = (
            _tokenize(tokenizer, text) for text in models.load_text()
        )
        embeddings = self._gpt.wte.weight.detach()
        counts = self._training.bincount(minlength=len(embeddings))
        predicted = counts.argsort(descending=True, stable=True)[:_PREDICTED_TOKENS]
        self._head = embeddings[predicted]
        self._labels = torch.full_like(counts, _IGNORED)
        self._labels[predicted] = torch.arange(len(predicted))
        # Every method trains on the same batches, so the frozen blocks see each only once.
        self._features = functools.lru_cache(maxsize=2 * _STEPS)(self._run_frozen_blocks)

    def make_model(self, seed: int) -> nn.Module:
        return _UpperBlocks(self._gpt, self._head)

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), fused=True)

    def batches(self, seed: int) -> Iterator[Tensor]:
        return self._batches(self._training, seed)

    def evaluate(self, model: nn.Module) -> Scores:
        held_out = islice(self._batches(self._validation, seed=0), 32)
        return Scores(float(torch.stack([model(batch) for batch in held_out]).mean()))

    def _batches(self, tokens: Tensor, seed: int) -> Iterator[Tensor]:
        for passages in models.batches(tokens, self.batch_size, self.context, seed):
            yield self._features(tuple(passages.flatten().tolist()))

    @torch.no_grad()
    def _run_frozen_blocks(self, tokens: tuple[int, ...]) -> Tensor:
        passages = torch.tensor(tokens).view(-1, self.context + 1)
        hidden = self._gpt.wte(passages[:, :-1]) + self._gpt.wpe.weight[: self.context]
        for block in self._gpt.h[:-_TRAINED_BLOCKS]:
            hidden = block(hidden)
        return torch.cat([hidden, self._labels[passages[:, 1:]].unsqueeze(2)], dim=2)


def _tokenize(tokenizer: Any, text: Tensor) -> Tensor:
    """Return the tokens of `text` without its indents, which would be nearly half of them."""
    lines = text.numpy().tobytes().decode(errors="replace").splitlines()
    encoded = tokenizer([f"{line.strip()}\n" for line in lines if line.strip()]).input_ids
    return torch.tensor([token for line in encoded for token in line])


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)


class _ResidualBlock(nn.Module):
    """Two convolutions beside a shortcut, under the names of timm's checkpoint."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = _convolution(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
            )

    def forward(self, images: Tensor) -> Tensor:
        change: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(images)).relu()))
        return change.add(self.downsample(images)).relu()


class _ResNet18(Classifier):
    """He et al.'s network. timm's own class would need torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = _convolution(3, 64, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        for stage, width in enumerate((64, 128, 256, 512), start=1):
            blocks = _ResidualBlock(max(width // 2, 64), width), _ResidualBlock(width, width)
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 10)

    def classify(self, images: Tensor) -> Tensor:
        images = functional.interpolate(images, _IMAGE_SIDE, mode="bilinear").expand(-1, 3, -1, -1)
        hidden = functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, padding=1)
        for stage in range(1, 5):
            hidden = self.get_submodule(f"layer{stage}")(hidden)
        logits: Tensor = self.fc(hidden.mean((2, 3)))
        return logits


class ResNetTask(CnnTask):
    """Fine-tunes all of a ResNet-18 on Fashion-MNIST, with a new last layer.

    BatchNorm keeps its statistics, so that a batch means the same however the ranks share it.
    """

    model_name = "timm/resnet18.a1_in1k"
    batch_size = 32
    steps = _STEPS
    peak_learning_rate = _LEARNING_RATE
    test_images = 2500

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        weights = load_file(hf_hub_download(self.model_name, "model.safetensors"))
        self._weights = {name: held for name, held in weights.items() if not name.startswith("fc.")}

    def make_model(self, seed: int) -> nn.Module:
        with models.seeded(seed):
            model = _ResNet18()
        model.load_state_dict(self._weights | model.fc.state_dict(prefix="fc."))
        return model.eval()

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), fused=True)
