"""What users do with any torch optimizer, they can do with DistributedOptimizer."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from support.reference import assert_same_on_all_ranks
from support.training import (
    OPS,
    Network,
    Simulation,
    adam,
    assert_close,
    collectives_so_far,
    on_batch,
    prepare,
    sgd,
    take_step,
    train,
)
from torch_adasum import DistributedOptimizer

pytestmark = pytest.mark.transports("shared")

SCHEDULERS = {
    "StepLR": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8),
    "ReduceLROnPlateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
}


def fused_adam(parameters):
    return torch.optim.Adam(parameters, 0.01, eps=0.01, fused=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("made", ["before", "after"])
def test_schedulers_set_the_rate_without_a_warning(name, made):
    model = Network()
    simulation, plain = Simulation(model, adam), adam(model.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        schedulers = [SCHEDULERS[name](each) for each in simulation.optimizers]
        schedulers += [SCHEDULERS[name](plain)] if made == "before" else []
        optimizer = DistributedOptimizer(plain)
        schedulers += [SCHEDULERS[name](optimizer)] if made == "after" else []
        optimizer.load_state_dict(optimizer.state_dict())
        for step in range(4):
            train(model, optimizer, [step], simulation)
            for scheduler in schedulers:
                scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert optimizer.param_groups[0]["lr"] == simulation.optimizers[0].param_groups[0]["lr"] != 0.01
    simulation.check(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_wrapping_keeps_state_and_parameter_groups(rank, op):
    def make(parameters):
        first, *rest = parameters
        return adam([{"params": [first], "lr": 0.3}, {"params": rest}])

    model = Network()
    simulation, plain = Simulation(model, make, op), make(model.parameters())
    take_step(model, plain, on_batch(9))
    model.load_state_dict(simulation.model.state_dict())
    for each, replica in enumerate(simulation.replicas):
        # Each rank keeps its own state for Adasum, and takes rank 0's for gradients.
        replica(each if op == "adasum" else 0, 9).backward()
        simulation.optimizers[each].step()
        replica.load_state_dict(model.state_dict())

    optimizer = DistributedOptimizer(plain, OPS[op])
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [0.3, 0.01]
    train(model, optimizer, range(2), simulation)
    assert optimizer.state[model.gain]["step"] == 3
    simulation.check(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
@pytest.mark.parametrize("through", ["wrapper", "wrapped"])
def test_an_added_parameter_group_starts_from_rank_0_and_is_reduced(rank, op, through):
    old, new = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.full((2,), 5.0 + rank))
    plain = torch.optim.SGD([old], 1)
    optimizer = DistributedOptimizer(plain, OPS[op], groups=[[old]])
    (optimizer if through == "wrapper" else plain).add_param_group({"params": new, "lr": 2})
    new[rank].backward()
    optimizer.step()
    assert new.tolist() == {"adasum": [3, 3], "avg": [4, 4]}[op]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("op", "sync_every"), [("adasum", 1), ("adasum", 2), ("avg", 1)])
def test_layers_may_be_frozen_and_thawed_at_any_time_on_any_rank(op, sync_every):
    model, optimizer, simulation = prepare(op, sync_every=sync_every)
    for step, frozen_on in enumerate([{0, 1}, {0, 1}, {0, 1}, {0}, set(), {0, 1}]):

        def backward(model, rank, step=step, frozen_on=frozen_on):
            model.body.requires_grad_(rank not in frozen_on)
            model(rank, step).backward()
            model.body.requires_grad_(False)

        take_step(model, optimizer, backward)
        simulation.step(backward)
        if step == 1:
            assert_close(model.body, Network().body, 0)
    simulation.check(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_four_backward_passes_cost_one_reduction(rank, op):
    def backward(model, rank):
        for step in range(4):
            model(rank, step).backward()

    model, optimizer, simulation = prepare(op)
    before = collectives_so_far()
    backward(model, rank)
    assert collectives_so_far() == before
    optimizer.step()
    assert collectives_so_far() == before + 2  # which layers take part, and then the layers
    simulation.step(backward)
    simulation.check(model)


@pytest.mark.ranks(2)
def test_local_steps_do_not_communicate_until_asked_to():
    model, optimizer, simulation = prepare(sync_every=4)
    before = collectives_so_far()
    optimizer.synchronize()
    train(model, optimizer, range(3), simulation)
    assert collectives_so_far() == before
    optimizer.synchronize()
    simulation.synchronize()
    train(model, optimizer, range(4), simulation)
    simulation.check(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_gradients_that_a_gan_discards_change_nothing(rank, op):
    def parts(model):
        return [model.convolution, model.body], [model.extra]

    def parameters(modules):
        return [each for module in modules for each in module.parameters()]

    model, careful = Network(), Network()
    for each in model, careful:
        optimizers = [DistributedOptimizer(adam(parameters(part)), OPS[op]) for part in parts(each)]
        for step in range(6):
            optimizer = optimizers[step % 2]
            optimizer.zero_grad()
            only = parameters(parts(each)[step % 2]) if each is careful else None
            each(rank, step).backward(inputs=only)
            optimizer.step()
    assert_close(model, careful, 0)
    assert_same_on_all_ranks(*model.parameters())
    assert not torch.equal(model.extra.bias, Network().extra.bias)


@pytest.mark.ranks(2)
def test_a_closure_gives_its_loss_and_may_thaw_layers(rank):
    model, optimizer, simulation = prepare()
    expected = model(rank, 0).item()
    model.requires_grad_(False)

    def closure():
        loss = model.requires_grad_()(rank, 0)
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == expected
    simulation.step(on_batch(0))
    simulation.check(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("as_float", [False, True])
def test_a_line_search_on_averaged_gradients_is_that_of_one_process(rank, size, as_float):
    def search(wrap, ranks):
        model = Network().to(memory_format=torch.contiguous_format)
        plain = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

        def closure():
            model.zero_grad()
            loss = sum(model(each, 0) for each in ranks) / len(ranks)
            loss.backward()
            return loss.item() if as_float else loss.detach()

        return model, wrap(plain).step(closure)

    model, loss = search(lambda plain: DistributedOptimizer(plain, OPS["avg"]), [rank])
    alone, expected = search(lambda plain: plain, range(size))
    assert_close(model, alone)
    torch.testing.assert_close(loss, expected)


@pytest.mark.ranks(2)
def test_a_step_hook_on_the_wrapped_optimizer_sees_reduced_gradients(rank):
    weight = nn.Parameter(torch.zeros(2))
    plain = torch.optim.SGD([weight], 1)
    optimizer, seen = DistributedOptimizer(plain, OPS["sum"]), []
    for each in optimizer, plain:
        each.register_step_pre_hook(lambda *_: seen.append(weight.grad.tolist()))
    optimizer.register_state_dict_post_hook(lambda _, state: {**state, "mine": 1})
    weight[rank].backward()
    optimizer.step()
    assert seen == [[1 - rank, rank], [1, 1]]
    assert optimizer.state_dict()["mine"] == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
@pytest.mark.parametrize("make", [sgd, fused_adam])
@pytest.mark.parametrize("clips", [False, True])
def test_grad_scaler_gives_the_unscaled_and_clipped_reference(rank, op, make, clips):
    model, optimizer, simulation = prepare(op, make, Network(dtype=torch.float32))
    scaler = torch.amp.GradScaler("cpu", init_scale=65536 / (1 + rank))
    for step in range(3):

        def backward(model, rank, step=step):
            model(rank, step).backward()
            assert not clips or clip_grad_norm_(model.parameters(), 0.1) > 0.1

        optimizer.zero_grad()
        scaler.scale(model(rank, step)).backward()
        if clips:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        simulation.step(backward)
    simulation.check(model, 1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
@pytest.mark.parametrize("make", [sgd, fused_adam])
@pytest.mark.parametrize("overflows", [{1}, {0, 1}], ids=str)
def test_a_rank_that_overflows_sits_the_step_out(rank, op, make, overflows):
    model, optimizer, simulation = prepare(op, make, Network(dtype=torch.float32))
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(rank, step)).backward()
        if step == 1 and rank in overflows:
            model.body.weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        simulation.step(on_batch(step), {0, 1} - overflows if step == 1 else None)
        simulation.check(model, 1e-6)
    assert scaler.get_scale() == (32768 if rank in overflows else 65536)


@pytest.mark.ranks(2)
def test_grad_scaler_unscales_sparse_gradients_that_share_values(rank):
    tables = [nn.Embedding.from_pretrained(torch.zeros(2, 1), False, sparse=True) for _ in "ab"]
    optimizer = DistributedOptimizer(torch.optim.SGD([each.weight for each in tables], 1))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale((sum(each(torch.tensor([rank])) for each in tables) * 3).sum()).backward()
    scaler.step(optimizer)
    assert [each.weight.tolist() for each in tables] == [[[-3], [-3]]] * 2


@pytest.mark.ranks(1)
def test_a_step_that_raises_does_not_spoil_the_next_loss_scale():
    weight = nn.Parameter(torch.zeros(()))
    plain = torch.optim.SGD([weight], 1)
    optimizer, scaler = DistributedOptimizer(plain), torch.amp.GradScaler("cpu")
    scaler.scale(weight).backward()
    with plain.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scaler.step(optimizer)
    optimizer.zero_grad()
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    assert weight.item() == -1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("sync_every", [1, 2])
def test_join_uses_the_active_ranks_update(rank, op, sync_every):
    model, optimizer, simulation = prepare(op, sync_every=sync_every)
    batches = [3, 5]
    for _ in range(2):
        with Join([optimizer]):
            train(model, optimizer, range(batches[rank]))
        for step in range(5):
            simulation.step(on_batch(step), [r for r in range(2) if step < batches[r]])
        simulation.synchronize()
        simulation.check(model)
        batches.reverse()


@pytest.mark.ranks(2)
def test_join_takes_two_optimizers(rank):
    a, b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizers = [
        DistributedOptimizer(torch.optim.SGD([a], 1)),
        DistributedOptimizer(torch.optim.SGD([b], 1), OPS["sum"]),
    ]
    with Join(optimizers):
        for _ in range(1 + 2 * rank):
            a.grad, b.grad = torch.ones(()), torch.ones(())
            for optimizer in optimizers:
                optimizer.step()
    assert (a.item(), b.item()) == (-3, -4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_a_deep_copy_trains_the_copied_model(rank, op):
    model, optimizer, simulation = prepare(op, process_group=dist.group.WORLD)
    lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, range(2), simulation)
    copied = copy.deepcopy((model, optimizer))
    simulation.check(model)
    with Join([copied[1]]):
        train(*copied, range(1 + rank))
    simulation.step(on_batch(0))
    simulation.step(on_batch(1), [1])
    simulation.check(copied[0])


class WithModes(torch.optim.SGD):
    """Like a schedule-free optimizer, it evaluates other weights than it trains."""

    @torch.no_grad()
    def shift(self, sign):
        for each in self.param_groups[0]["params"]:
            each.add_(self.state[each]["momentum_buffer"], alpha=sign)

    def train(self):
        self.shift(-1)

    def eval(self):
        self.shift(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["adasum", "avg"])
def test_train_and_eval_reach_the_wrapped_optimizer(op):
    model, optimizer, simulation = prepare(op, lambda each: WithModes(each, 0.05, 0.9))
    for step in range(3):
        train(model, optimizer, [step], simulation)
        expected = (model.gain + optimizer.state[model.gain]["momentum_buffer"]).item()
        optimizer.eval()
        assert model.gain == expected
        optimizer.train()
    train(model, optimizer, [3], simulation)
    simulation.check(model)

    # Trainers ask before they call.
    assert not any(hasattr(prepare(op)[1], name) for name in ("train", "eval"))
