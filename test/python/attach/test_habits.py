"""Accumulation, loss scaling, unused parameters, Join and checkpoints, under attach."""

import contextlib
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from support import reference
from support.attached import Model, Simulation, adamw, attached_ddp, batch, stretch_of, train, whole
from support.layouts import mesh_of, shard
from torch_adasum import adasum_hook, attach

pytestmark = [pytest.mark.transports("shared")]

either_wrapper = pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])


def wrap(wrapper, model=None):
    model = Model() if model is None else model
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    return shard(model, mesh_of(dp=dist.get_world_size()))


def prepare(wrapper, model=None, **settings):
    model = wrap(wrapper, model)
    optimizer = adamw(model.parameters(), **settings)
    return model, optimizer, attach(model, optimizer)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "adasum")
        yield


@contextlib.contextmanager
def no_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


@pytest.mark.ranks(3)
@either_wrapper
def test_accumulation_and_clipping(rank, size, wrapper):
    model, optimizer, attachment = prepare(wrapper)
    simulation = Simulation(size)
    for step in (0, 2):
        optimizer.zero_grad()
        with no_sync(model):
            model(batch(rank, step)).backward()
        model(batch(rank, step + 1)).backward()
        norm = whole(clip_grad_norm_(model.parameters(), 0.1))
        with no_warning():
            optimizer.step()

        simulation.reduce(lambda model, p, s=step: model(batch(p, s)) + model(batch(p, s + 1)))
        torch.testing.assert_close(norm, clip_grad_norm_(simulation.model.parameters(), 0.1))
        simulation.step()
    simulation.check(model.parameters(), attachment)


@pytest.mark.ranks(4)
@either_wrapper
def test_batches_count_alike_without_no_sync(rank, size, wrapper):
    model, optimizer, attachment = prepare(wrapper)
    simulation = Simulation(size)
    simulation.reduce(lambda model, position: model(batch(position, 0)))
    with no_warning():
        for times in (1, 2, 3):
            model(batch(rank, 0)).backward()
            torch.testing.assert_close(
                [whole(each.grad) for each in model.parameters()],
                [times * each.grad for each in simulation.model.parameters()],
            )
        optimizer.step()
    assert stretch_of(attachment) == pytest.approx(simulation.stretch)


@pytest.mark.ranks(2)
def test_a_penalty_may_have_a_backward_pass_of_its_own(rank, size):
    """DDP does not reduce it, but it is the same on all ranks."""
    model, optimizer, attachment = attached_ddp()
    simulation = Simulation(size)
    for step in range(3):
        optimizer.zero_grad()
        model(batch(rank, step)).backward()
        simulation.reduce(lambda model, position, step=step: model(batch(position, step)))
        for each in (model, simulation.model):
            sum(weight.abs().sum() for weight in each.parameters()).backward()
        optimizer.step()
        simulation.step()
    simulation.check(model.parameters(), attachment)


@pytest.mark.ranks(2)
@either_wrapper
def test_a_discarded_gradient_counts_for_nothing(rank, size, wrapper):
    model, optimizer, attachment = prepare(wrapper)
    model(batch(rank, 9)).backward()
    with no_warning():
        train(model, optimizer, [0])
    Simulation(size).train([0]).check(model.parameters(), attachment)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [False, True])
@either_wrapper
def test_grad_scaler_skips_an_overflow_on_all_ranks(rank, size, wrapper, fused):
    model, optimizer, attachment = prepare(wrapper, Model(torch.float32), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        model.zero_grad()  # the optimizer does not hear of this
        loss = model(batch(rank, step, torch.float32))
        scaler.scale(loss * (math.inf if (step, rank) == (1, 1) else 1)).backward()
        with no_warning():
            scaler.step(optimizer)
        scaler.update()
        assert ("adasum/skipped" in attachment.stats()) == (step == 1)
        assert (stretch_of(attachment) == 0) == (step == 1)
    assert scaler.get_scale() == 512
    simulation = Simulation(size, Model(torch.float32)).train([0, 2], torch.float32)
    simulation.check(model.parameters(), attachment, 1e-5)


@pytest.mark.ranks(2)
@either_wrapper
def test_bfloat16_parameters(size, wrapper):
    model, optimizer, attachment = prepare(wrapper, Model(torch.bfloat16))
    train(model, optimizer, [0], dtype=torch.bfloat16)
    simulation = Simulation(size, Model(torch.bfloat16)).train([0], torch.bfloat16)
    simulation.check(model.parameters(), tolerance=2**-8)
    assert stretch_of(attachment) == pytest.approx(simulation.stretch)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32], ids=str)
def test_fsdps_mixed_precision(rank, size, reduce_dtype):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    model = fully_shard(Model(torch.float32), mesh=mesh_of(dp=size), mp_policy=policy)
    optimizer = adamw(model.parameters())
    attachment = attach(model, optimizer)
    model(batch(rank, 0, torch.bfloat16)).backward()
    optimizer.step()

    simulation = Simulation(size, Model(torch.float32).bfloat16())
    simulation.reduce(lambda model, position: model(batch(position, 0, torch.bfloat16)))
    for each, expected in zip(model.parameters(), simulation.model.parameters(), strict=True):
        torch.testing.assert_close(whole(each.grad), expected.grad.float(), rtol=2**-7, atol=0)
    assert stretch_of(attachment) == pytest.approx(simulation.stretch)


class Adapted(Model):
    """A frozen layer with a low-rank adapter that starts at zero, and a tied and a spare layer."""

    def __init__(self):
        super().__init__()
        self.up.requires_grad_(False)
        self.a, self.b = nn.Linear(5, 2, bias=False), nn.Linear(2, 7, bias=False)
        nn.init.zeros_(self.b.weight)
        self.tied, self.spare = nn.Linear(5, 1), nn.Linear(5, 1)
        self.tied.weight = self.head.weight
        self.double()

    def forward(self, x, use_spare=False):
        y = self.down((self.up(x) + self.b(self.a(x))).tanh())
        return (self.head(y) + self.tied(x) + (self.spare(x) if use_spare else 0)).square().mean()


@pytest.mark.ranks(3)
@either_wrapper
def test_frozen_tied_and_unused_parameters_and_zero_gradients(rank, size, wrapper):
    def loss_of(model, position, step):
        # FSDP2 needs all ranks to use the same parameters.
        return model(batch(position, step), step == 1 and (wrapper == "fsdp" or position != 1))

    if wrapper == "ddp":
        model, optimizer, attachment = attached_ddp(Adapted(), ddp={"find_unused_parameters": True})
    else:
        model, optimizer, attachment = prepare(wrapper, Adapted())
    simulation = Simulation(size, Adapted())
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
        simulation.reduce(lambda model, position, step=step: loss_of(model, position, step))
        simulation.step()
        simulation.check(model.parameters(), attachment)
        assert ("adasum/agreement/a.weight" in attachment.stats()) == (step > 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hooked", [False, True], ids=["attach", "hook"])
def test_layers_that_are_frozen_in_turns_are_reduced(rank, hooked):
    """As Lightning's toggle_optimizer() has them."""
    model = DistributedDataParallel(Model(), find_unused_parameters=True)
    if hooked:
        model.register_comm_hook(None, adasum_hook)
    else:
        attach(model, adamw(model.parameters()))
    for step, layer in enumerate(2 * [model.module.up, model.module.head]):
        model.requires_grad_(False).zero_grad()
        layer.requires_grad_(True)
        model(batch(rank, step)).backward()
        reference.assert_same_on_all_ranks(layer.weight.grad)
        assert sum(each.requires_grad for each in model.parameters()) == 2


@pytest.mark.ranks(2)
def test_sparse_gradients(rank, size):
    class Table(nn.Embedding):
        def forward(self, position):
            return super().forward(torch.tensor([0, 1 + position])).sin().sum()

    def table(sparse):
        torch.manual_seed(0)
        return Table(5, 3, sparse=sparse, dtype=torch.float64)

    model, optimizer, attachment = attached_ddp(table(sparse=True), torch.optim.SparseAdam)
    model(rank).backward()
    optimizer.step()
    simulation = Simulation(size, table(sparse=False))
    simulation.reduce(lambda model, position: model(position))
    torch.testing.assert_close(model.module.weight.grad.to_dense(), simulation.model.weight.grad)
    assert stretch_of(attachment) == pytest.approx(simulation.stretch)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("compression", [None, torch.float16], ids=str)
def test_rounding_noise_does_not_move_the_stretch(rank, compression):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(5, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
    model, optimizer, attachment = attached_ddp(layers, compression=compression)
    # The ranks' gradients are nearly equal, but for the first bias's, which is truly zero.
    torch.manual_seed(1)
    x = torch.randn(16, 5) + 1e-3 * batch(rank, 0, torch.float32)[0] * torch.randn(16, 1)
    (model(x) - 1).square().mean().backward()
    optimizer.step()
    assert attachment.stats()["adasum/agreement/0.bias"] < 0.7
    assert stretch_of(attachment) == pytest.approx(1, abs=0.01)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("how", ["parameters", "autocast"])
def test_nor_does_the_noise_of_bfloat16(rank, how):
    stretches = []
    for bias in (False, True):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(5, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
        layers[0].bias.requires_grad_(bias)
        dtype = torch.bfloat16 if how == "parameters" else torch.float32
        model, optimizer, attachment = attached_ddp(layers.to(dtype))
        x = torch.randn(16, 5) + 0.05 * batch(rank, 0, torch.float32)[0] * torch.randn(16, 1)
        with torch.autocast("cpu", enabled=how == "autocast"):
            loss = (model(x.to(dtype)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        stretches.append(stretch_of(attachment))
    assert attachment.stats()["adasum/agreement/0.bias"] < 0.7
    assert stretches[1] == pytest.approx(stretches[0], rel=1e-12)


@pytest.mark.ranks(2)
def test_stats(rank):
    class Three(nn.ParameterDict):
        __call__ = nn.Module.__call__

        def forward(self, rank):
            return self["equal"].sum() + self["orthogonal"][rank] + 0 * self["zero"].sum()

    three = Three({name: torch.ones(2) for name in ("equal", "orthogonal", "zero")})
    model, optimizer, attachment = attached_ddp(three)
    healthy = {"adasum/late_rank": -1, "adasum/late_share": 0, "adasum/late_seconds": 0}
    healthy |= {"adasum/cut_rank": -1, "adasum/cut_share": 0}
    assert attachment.stats() == {"adasum/stretch": 1, "adasum/effective_ranks": 1, **healthy}
    model(rank).backward()
    optimizer.step()
    stretch = (1 + math.sqrt(2)) / 2
    with reference.in_turn(rank):
        assert attachment.stats() == {
            "adasum/stretch": stretch,
            "adasum/effective_ranks": pytest.approx(2 / (1 + 0.5)),  # the correlations are 1 and 0
            **healthy,
            "adasum/agreement/equal": 1,
            "adasum/agreement/orthogonal": 0,
        }


@pytest.mark.ranks(3)
def test_a_rank_that_has_joined_gives_zeros(rank, size):
    model, optimizer, attachment = attached_ddp()
    batches = [1, 3, 3]
    with Join([model]):
        train(model, optimizer, range(batches[rank]))
    simulation = Simulation(size)
    for step in range(3):
        simulation.reduce(lambda model, p, s=step: model(batch(p, s)) if s < batches[p] else None)
        simulation.step()
    simulation.check(model.parameters())

    model(batch(rank, 3)).backward()  # with no zero_grad(), which would drop older reductions
    with no_warning():
        optimizer.step()
    assert len(set(reference.everyones(stretch_of(attachment)))) == 1
    reference.assert_same_on_all_ranks(*(each.grad for each in model.parameters()))


def save(model, optimizer, folder):
    checkpoint.save(
        dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )


def load(model, optimizer, folder):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


@pytest.mark.ranks(2)
@either_wrapper
def test_a_distributed_checkpoint_resumes_exactly_and_without_attach(size, wrapper, tmp_path):
    model, optimizer, _ = prepare(wrapper)
    train(model, optimizer, range(2))
    save(model, optimizer, tmp_path)
    train(model, optimizer, [2, 3])

    resumed, optimizer, _ = prepare(wrapper)
    load(resumed, optimizer, tmp_path)
    train(resumed, optimizer, [2, 3])
    for each, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert whole(each).equal(whole(expected))

    plain = wrap(wrapper)
    optimizer = adamw(plain.parameters())
    load(plain, optimizer, tmp_path)
    train(plain, optimizer, [2])
    simulation = Simulation(size).train(range(2))
    simulation.tuned_for = size
    simulation.train([2]).check(plain.parameters())


def save_on_two_ranks(folder):
    model, optimizer, _ = prepare("fsdp")
    train(model, optimizer, range(2))
    save(model, optimizer, folder)


def resume_on_three_ranks(folder):
    simulation = Simulation(2).train(range(2))
    simulation.size = 3
    simulation.train([2])
    for wrapper in ("ddp", "fsdp"):
        model, optimizer, attachment = prepare(wrapper)
        load(model, optimizer, folder)
        train(model, optimizer, [2])
        simulation.check(model.parameters(), attachment)


def test_a_checkpoint_resumes_on_other_ranks_and_another_wrapper(workers, tmp_path):
    workers.run(2, save_on_two_ranks, {"folder": tmp_path})
    workers.run(3, resume_on_three_ranks, {"folder": tmp_path})


@pytest.mark.ranks(2)
def test_rank_zeros_file_resumes_every_rank(rank, size, tmp_path):
    model, optimizer, _ = attached_ddp()
    train(model, optimizer, range(2))
    if rank == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state")
    dist.barrier()
    model, optimizer, attachment = attached_ddp()
    for each, state in zip((model, optimizer), torch.load(tmp_path / "state"), strict=True):
        each.load_state_dict(state)
    train(model, optimizer, [2])
    Simulation(size).train(range(3)).check(model.parameters(), attachment)
