"""The models and data. Every method sees the same samples in the same order."""

import math
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from benchmarks.common.sweep import Losses
from benchmarks.convergence.hook import HELD_OUT, WARM_UP, Split, lenet5, read_split

CONTEXT, WIDTH, HEADS = 32, 48, 4
ENCODER, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 10


@dataclass
class Task:
    title: str
    model: Callable[[], nn.Module]
    train: Split
    validation: Split
    test: Split
    batch: int  # for each rank
    batches: int  # of all ranks together
    rate: float  # where the search for one rank's rate starts
    clip: float | None = None


def loss_of(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


@torch.no_grad()
def evaluate(task: Task, model: nn.Module) -> Losses:
    def mean_loss(split: Split) -> float:
        parts = zip(*(each.split(250) for each in split), strict=True)
        loss = sum(loss_of(model, *part).item() * len(part[0]) for part in parts) / len(split[0])
        return loss if math.isfinite(loss) else math.inf

    return Losses(mean_loss(task.validation), mean_loss(task.test))


def share_of_peak(step: int, steps: int) -> float:
    """The rate's schedule: a linear warm-up, then linear decay."""
    peak = math.ceil(WARM_UP * steps)
    return min((step + 1) / peak, (steps - step) / (steps - peak))


def verses() -> list[tuple[str, str]]:
    """Each verse of the King James text, after its book, from Debian's bible-kjv."""
    text = subprocess.check_output(["bible", "-f", "gen1:1-rev22:21"], text=True)
    places = (line.split(" ", 1) for line in text.splitlines())
    return [(place.rstrip("0123456789:"), verse) for place, verse in places]


def three_splits(inputs: torch.Tensor, targets: torch.Tensor, held_out: int) -> list[Split]:
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    parts = order.split([len(order) - 2 * held_out, held_out, held_out])
    return [(inputs[part], targets[part]) for part in parts]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(
            Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters)
        )

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.body(
            self.embedding(text) + self.positions(torch.arange(CONTEXT).expand_as(text))
        )


def transformer() -> Task:
    text = "\n".join(verse for _, verse in verses()).encode()
    alphabet, codes = torch.frombuffer(bytearray(text), dtype=torch.uint8).unique(
        return_inverse=True
    )
    windows = codes.unfold(0, CONTEXT + 1, CONTEXT + 1)
    splits = three_splits(windows[:, :-1], windows[:, 1:], 2000)
    model = partial(Transformer, len(alphabet))
    return Task("Character transformer", model, *splits, batch=4, batches=4096, rate=0.006)


def lenet() -> Task:
    folder = Path("/usr/share/datasets/fashion-mnist")
    images, labels = read_split(folder, "train")
    train, validation = (
        (images[part], labels[part]) for part in (slice(HELD_OUT, None), slice(HELD_OUT))
    )
    test = read_split(folder, "t10k")
    return Task("LeNet-5", lenet5, train, validation, test, batch=32, batches=1792, rate=0.003)


class BookOfVerse(nn.Module):
    def __init__(self, books: int, lora: bool) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import AutoModel

        super().__init__()
        # Dropout would differ between ranks and their simulation.
        settings = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        self.encoder = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False, **settings)
        self.encoder.embeddings.requires_grad_(False)
        if lora:
            inject_adapter_in_model(
                LoraConfig(r=8, target_modules=["query", "value"]), self.encoder
            )
        self.head = nn.Linear(self.encoder.config.hidden_size, books)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = tokens != self.encoder.config.pad_token_id
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def minilm(lora: bool) -> Task:
    from transformers import AutoTokenizer

    books, texts = zip(*verses(), strict=True)
    numbers = {book: number for number, book in enumerate(dict.fromkeys(books))}
    shape = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    tokens = AutoTokenizer.from_pretrained(ENCODER)(list(texts), **shape).input_ids
    splits = three_splits(tokens, torch.tensor([numbers[book] for book in books]), 1000)
    title, rate = ("MiniLM, LoRA", 0.002) if lora else ("MiniLM, full", 0.0002)
    model = partial(BookOfVerse, len(numbers), lora)
    model()  # or each forked rank would spend seconds on its imports
    return Task(title, model, *splits, batch=4, batches=1024, rate=rate, clip=1)


TASKS: dict[str, Callable[[], Task]] = {
    "transformer": transformer,
    "lenet": lenet,
    "minilm": partial(minilm, lora=False),
    "minilm-lora": partial(minilm, lora=True),
}
