"""Seeded random training loops under attach, against one process that follows the definitions."""

import contextlib
import random
import statistics
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from attach.test_habits import no_sync, no_warning
from support import reference
from support.attached import RATE, adamw, batch, stretch_of, whole
from support.layouts import mesh_of
from torch_adasum import attach

pytestmark = pytest.mark.transports("shared")

BLOCKS = 3


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(BLOCKS))
        self.head = nn.Linear(5, 1)
        self.double()

    def forward(self, x, skipped=None, reentrant=None):
        y = x.clone().requires_grad_()  # a reentrant checkpoint needs that
        for number, block in enumerate(self.blocks):
            if number != skipped:
                y = block(y) if reentrant is None else checkpoint(block, y, use_reentrant=reentrant)
                y = y.tanh()
        return (self.head(y) - x[:, :1] * x[:, 1:2] - 0.3).square().mean()


@dataclass
class Pass:
    syncs: bool = True
    forwards: int = 1
    skipped: int | None = None
    skips_on: int | None = None  # a rank, or None for all
    then: tuple[str, str] | None = None  # what happens to the gradients afterwards, and to whose


@dataclass
class Step:
    passes: list[Pass]
    frozen: int | None
    closure: bool
    then: tuple[str, str] | None


@dataclass
class Loop:
    wrapper: str
    options: dict
    reentrant: bool | None
    optimizers: int
    steps: list[Step] = field(default_factory=list)


def draw_loop(seed, size):
    draw = random.Random(seed)
    wrapper = draw.choice(["ddp", "fsdp"])
    # DDP itself cannot combine unused parameters with reentrant checkpoints.
    reentrant = draw.choice([None, False, True])
    changes = not (wrapper == "ddp" and reentrant)
    options = {}
    if wrapper == "ddp":
        options = {
            "find_unused_parameters": changes,
            "gradient_as_bucket_view": draw.random() < 0.4,
            "bucket_cap_mb": draw.choice([25, 0.0002]),
        }
    loop = Loop(wrapper, options, reentrant, draw.choice([1, 1, 2]))

    def edit(ways):
        return draw.choice(ways), draw.choice(["all", "all", "head"])

    discards = ["none", "zero", "data", "optimizer"]
    for _ in range(4):
        passes = []
        for _ in range(draw.randint(1, 4)):
            one = Pass(syncs=draw.random() < 0.6)
            one.forwards = draw.choice([1, 1, 2]) if changes else 1
            if changes and draw.random() < 0.3:
                one.skipped = draw.randrange(BLOCKS)
                one.skips_on = (
                    draw.choice([None, draw.randrange(size)]) if wrapper == "ddp" else None
                )
            if draw.random() < 0.3:
                one.then = edit([*discards, "halve"] if one.syncs else discards)
            passes.append(one)
        passes[-1].syncs = draw.random() < 0.97
        if wrapper == "ddp" and any(one.then and not one.syncs for one in passes):
            for one in passes:  # DDP itself raises if what it saw used has no gradient
                one.skipped = None
        frozen = draw.choice([None, None, 0, 1]) if changes else None
        then = (draw.choice(discards), "all") if draw.random() < 0.85 else None
        loop.steps.append(Step(passes, frozen, draw.random() < 0.3, then))
    return loop


def loss_of(model, one, rank, number, reentrant=None):
    skipped = one.skipped if one.skips_on in (None, rank) else None
    return sum(model(batch(rank, 2 * number + i), skipped, reentrant) for i in range(one.forwards))


def chosen(chain, whose):
    return list((chain if whose == "all" else chain.head).parameters())


def freeze(chain, frozen):
    for number, block in enumerate(chain.blocks):
        block.requires_grad_(number != frozen)


class Real:
    def __init__(self, loop, size):
        self.loop, self.chain = loop, Chain()
        freeze(self.chain, loop.steps[0].frozen)
        if loop.wrapper == "ddp":
            self.model = DistributedDataParallel(self.chain, **loop.options)
        else:
            mesh = mesh_of(dp=size)
            for each in [*self.chain.blocks, self.chain]:
                self.model = fully_shard(each, mesh=mesh)
        self.parameters = list(self.chain.parameters())
        self.head = chosen(self.chain, "head")
        parts = [self.parameters[:2], self.parameters[2:]][2 - loop.optimizers :]
        self.optimizers = [adamw(p) for p in (parts if len(parts) == 2 else [self.parameters])]
        self.attachment = attach(self.model, self.optimizers)

    def edit(self, way, whose):
        if way == "optimizer" and whose == "all":
            for each in self.optimizers:
                each.zero_grad()
        for each in self.parameters if whose == "all" else self.head:
            if way in ("none", "optimizer") or each.grad is None:
                each.grad = None
            elif way == "halve":
                each.grad.mul_(0.5)
            else:
                (each.grad if way == "zero" else each.grad.data).zero_()

    def backward(self, step, first):
        for number, one in enumerate(step.passes, first):
            with contextlib.nullcontext() if one.syncs else no_sync(self.model):
                loss_of(self.model, one, dist.get_rank(), number, self.loop.reentrant).backward()
            if one.then:
                self.edit(*one.then)

    def step(self, step, first):
        freeze(self.chain, step.frozen)
        run = partial(self.backward, step, first)
        if not step.closure:
            run()
        self.optimizers[0].step(run if step.closure else None)
        for each in self.optimizers[1:]:
            each.step()


class Reference:
    """For each parameter, the results that its gradient holds, and each rank's own part."""

    def __init__(self, loop, size):
        self.is_ddp, self.size, self.chain = loop.wrapper == "ddp", size, Chain()
        self.optimizer = adamw(self.chain.parameters())
        self.lengths = {each: [] for each in self.chain.parameters()}
        self.own = {}
        self.touched = set()  # DDP reduces what any rank has used since the last reduction

    def edit(self, way, whose):
        for each in chosen(self.chain, whose):
            if way == "halve":
                each.grad = None if each.grad is None else each.grad / 2
                continue
            self.lengths[each] = []
            had_one = each.grad is not None
            if self.is_ddp:  # FSDP2 keeps a rank's own part out of reach
                had_one |= self.own.pop(each, None) is not None
            each.grad = torch.zeros_like(each) if had_one and way in ("zero", "data") else None

    def backward(self, one, number):
        trained = [each for each in self.chain.parameters() if each.requires_grad]
        for rank in range(self.size):
            loss = loss_of(self.chain, one, rank, number)
            gradients = torch.autograd.grad(loss, trained, allow_unused=True)
            for each, gradient in zip(trained, gradients, strict=True):
                if gradient is not None:
                    own = self.own.setdefault(each, each.new_zeros(self.size, *each.shape))
                    own[rank] += gradient
                    self.touched.add(each)
        for each in self.touched if one.syncs else []:
            inputs = self.own.pop(each, each.new_zeros(self.size, *each.shape))
            result, length = reference.normalized(inputs)
            each.grad = result if each.grad is None else each.grad + result
            self.lengths[each] += [length] if length else []
        self.touched = set() if one.syncs else self.touched
        if one.then:
            self.edit(*one.then)

    def step(self, step, first):
        """Returns the stretch, or None if DDP is left with gradients that it has not reduced."""
        freeze(self.chain, step.frozen)
        for number, one in enumerate(step.passes, first):
            self.backward(one, number)
        if self.own and self.is_ddp:
            return None
        held = [statistics.mean(each) for each in self.lengths.values() if each]
        is_new = any(each.syncs for each in step.passes)
        stretch = statistics.mean(held) if held and is_new else 1
        self.optimizer.param_groups[0].update(lr=RATE * stretch, betas=(0.9**stretch, 0.999))
        self.optimizer.step()
        return stretch


def check_loop(seed, size):
    loop = draw_loop(seed, size)
    real, expected = Real(loop, size), Reference(loop, size)
    for number, step in enumerate(loop.steps):
        if not step.passes[-1].syncs:
            if loop.wrapper == "ddp" and expected.step(step, 4 * number) is None:
                with pytest.raises(RuntimeError, match="was not reduced by attach"):
                    real.step(step, 4 * number)
            return
        stretch = expected.step(step, 4 * number)
        with no_warning():
            real.step(step, 4 * number)
        assert stretch_of(real.attachment) == pytest.approx(stretch, abs=1e-9), (number, loop)
        torch.testing.assert_close(
            [whole(each) for each in real.parameters],
            list(expected.chain.parameters()),
            rtol=0,
            atol=1e-8,
            msg=lambda text, number=number: f"{text}\nstep {number} of {loop}",
        )
        if step.then:
            real.edit(*step.then)
            expected.edit(*step.then)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("first", [0, 8])
def test_a_random_loop_matches_or_is_refused(size, first):
    for seed in range(first, first + 8):
        check_loop(seed, size)


@pytest.mark.soak
@pytest.mark.ranks(3, limit=3000)
def test_many_random_loops(size):
    for seed in range(100, 500):
        check_loop(seed, size)
