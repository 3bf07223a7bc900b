"""Any optimizer is stretched or refused: all of torch's, and one of each other kind."""

import inspect
import random
import warnings
from functools import partial

import pytest
import pytorch_optimizer
import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper
from torch import optim
from torch.nn.parallel import DistributedDataParallel

from support.attached import Model, Simulation, adamw, attached_ddp, stretch_of, train
from support.optimizers import STRETCH, Given, Run, check_one_step, check_settled, settings_in_step
from torch_adasum import attach, declare_optimizer

pytestmark = [pytest.mark.transports("shared")]

OF_TORCH = [
    name
    for name, each in vars(optim).items()
    if inspect.isclass(each) and name not in ("Optimizer", "LBFGS", "SparseAdam")  # tested apart
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OF_TORCH)
def test_all_of_torchs(rank, name):
    make = partial(getattr(optim, name), lr=1e-4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "adasum")
        check_one_step(make, rank) if name == "Rprop" else check_settled(make, rank)


class Lookahead(optim.Optimizer):
    """Like some in use, it never calls Optimizer.__init__."""

    def __init__(self, parameters):
        self._inner = optim.Adam(parameters, 1e-4)
        self.param_groups, self.steps = self._inner.param_groups, 0
        self.slow = [each.detach().clone() for each in parameters]

    @torch.no_grad()
    def step(self):
        self._inner.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.steps % 6 == 0:
                fast.copy_(slow.lerp_(fast, 0.5))


class HeavyBall(optim.Optimizer):
    def __init__(self, parameters, name="momentum"):
        super().__init__(parameters, {"lr": 1e-4, name: 0.9})
        self.name = name

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                velocity = self.state[each].setdefault("velocity", torch.zeros_like(each))
                each -= group["lr"] * velocity.mul_(group[self.name]).add_(each.grad)


class IgnoringItsClosure(HeavyBall):
    def step(self, closure=None):
        super().step()


class LineSearch(HeavyBall):
    def step(self, closure):
        closure(backward=True)
        super().step()


def adafactor(parameters, **settings):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, **settings)


def two_steps_of_sam(optimizer, backward):
    backward()
    optimizer.first_step(zero_grad=True)
    backward()
    optimizer.second_step()


def sam_with_closure(optimizer, backward):
    backward()
    optimizer.step(backward)


SAM = partial(pytorch_optimizer.SAM, base_optimizer=optim.AdamW, lr=1e-4)
# With the setting that holds each one's momentum, if that is to be shortened.
OTHERS = {
    "Lion": (pytorch_optimizer.Lion, "betas", {}),
    "LAMB": (partial(pytorch_optimizer.Lamb, lr=1e-4), "betas", {}),
    "SOAP": (partial(pytorch_optimizer.SOAP, lr=1e-4, eps=1e-3), "betas", {}),
    "NAdam": (partial(optim.NAdam, lr=1e-4), "betas", {}),
    "a sum": (HeavyBall, "momentum", {}),
    "a closure that is ignored": (IgnoringItsClosure, "momentum", {}),
    "a closure with arguments": (
        LineSearch,
        "momentum",
        {"step": lambda optimizer, run: optimizer.step(lambda backward: run())},
    ),
    "Adafactor": (partial(adafactor, warmup_init=True), None, {}),
    "Adafactor with momentum": (
        partial(adafactor, lr=1e-4, relative_step=False, beta1=0.9),
        "beta1",
        {},
    ),
    "schedule-free": (partial(AdamWScheduleFree, lr=1e-4), None, {}),
    "schedule-free wrapper": (lambda p: ScheduleFreeWrapper(optim.SGD(p, 1e-4)), None, {}),
    "bare Lookahead": (Lookahead, "betas", {}),
    "Lookahead": (lambda p: pytorch_optimizer.Lookahead(optim.Adam(p, 1e-4), k=6), "betas", {}),
    "SAM": (SAM, "betas", {"step": two_steps_of_sam}),
    "SAM with a closure": (SAM, "betas", {"step": sam_with_closure}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OTHERS)
def test_one_of_each_kind(rank, name):
    make, momentum, arguments = OTHERS[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "adasum")
        ours, plain = check_settled(make, rank, **arguments)
    changed = settings_in_step(ours)
    assert changed.keys() & {"betas", "momentum", "beta1"} == ({momentum} - {None})
    if momentum:
        users = plain.optimizer.param_groups[0][momentum]
        assert ours.optimizer.param_groups[0][momentum] == users
        short = (users[0] ** STRETCH, *users[1:]) if momentum == "betas" else users**STRETCH
        assert changed[momentum] == pytest.approx(short)


@pytest.mark.ranks(2)
def test_prodigy(rank):
    check_one_step(Prodigy, rank)


class Warming(optim.Adam):
    def __init__(self, parameters, rule, sets_first=False):
        super().__init__(parameters, 1e-7)
        self.rule, self.sets_first, self.steps = rule, sets_first, 0

    def step(self):
        self.steps += 1
        if not self.sets_first:
            super().step()
        for group in self.param_groups:
            if (rate := self.rule(group["lr"], self.steps)) is not None:
                group["lr"] = rate
        if self.sets_first:
            super().step()


RULES = {
    "absolute": lambda rate, step: 1e-5 * step,
    "relative": lambda rate, step: 1.1 * rate,
    "late": lambda rate, step: 100 * rate if step == 50 else None,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sets_first", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_an_optimizer_that_schedules_its_own_rate(rank, rule, sets_first):
    make = partial(Warming, rule=RULES[rule], sets_first=sets_first)
    ours, plain = check_settled(make, rank, tolerance=1e-3)
    assert ours.optimizer.param_groups[0]["lr"] == plain.optimizer.param_groups[0]["lr"] > 1e-6


@pytest.mark.ranks(2)
def test_a_rate_that_is_set_against_a_declaration_raises(rank):
    class Late(Warming):
        pass

    declare_optimizer(Late, ("betas", 0))
    run = Run(partial(Late, rule=RULES["late"]), rank)
    for _ in range(49):
        run.step()
    with pytest.raises(RuntimeError, match=r"set its own 'lr'.*declare_optimizer"):
        run.step()


@pytest.mark.ranks(2)
def test_a_declared_momentum(rank):
    class Mine(HeavyBall):
        pass

    make = partial(Mine, name="friction")
    assert "friction" not in settings_in_step(check_settled(make, rank)[0])
    declare_optimizer(Mine, "friction", buffer="velocity")
    assert settings_in_step(check_settled(make, rank)[0])["friction"] == pytest.approx(0.9**STRETCH)

    declare_optimizer(Mine, "friction")
    with pytest.raises(TypeError, match="cannot stretch Mine as declared"):
        Run(make, rank)
    declare_optimizer(Mine, "fiction")
    with pytest.raises(ValueError, match=r"'fiction' is no number.*'friction'"):
        Run(make, rank)


@pytest.mark.parametrize(
    "arguments",
    [(optim.SGD(Given().parameters()),), (HeavyBall, 0.9), (HeavyBall, ("betas", "0"))],
    ids=["instance", "value", "index"],
)
def test_a_bad_declaration(arguments):
    with pytest.raises(TypeError, match="adasum"):
        declare_optimizer(*arguments)


@pytest.mark.ranks(2)
def test_one_whose_copy_cannot_step_needs_a_declaration(rank):
    class Particular(HeavyBall):
        def step(self):
            assert self.param_groups[0]["params"][0].shape == (5, 5)
            super().step()

    with pytest.raises(TypeError, match=r"cannot tell how.*Particular.*declare_optimizer"):
        Run(Particular, rank, side=5)
    declare_optimizer(Particular, "momentum", buffer="velocity")
    check_settled(Particular, rank, side=5)


@pytest.mark.ranks(2)
def test_one_that_no_recipe_stretches_is_refused(rank):
    class Averaging(optim.Optimizer):
        """Its weights follow from its state alone, and it has no rate."""

        def __init__(self, parameters):
            super().__init__(parameters, {})

        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.copy_(self.state[each].setdefault("own", each.clone()).sub_(each.grad))

    with pytest.raises(TypeError, match="cannot stretch Averaging, whose steps"):
        Run(Averaging, rank)


@pytest.mark.ranks(2)
def test_finding_a_recipe_leaves_no_trace():
    model = DistributedDataParallel(Given())
    optimizer = pytorch_optimizer.Lion(model.parameters())
    before = repr(optimizer.state_dict()), torch.get_rng_state().tolist(), random.getstate()
    attach(model, optimizer)
    assert (
        repr(optimizer.state_dict()),
        torch.get_rng_state().tolist(),
        random.getstate(),
    ) == before
    assert model.module.weight.equal(Given().weight)


@pytest.mark.ranks(2)
def test_an_optimizer_that_attach_was_not_given_is_stretched_too(size):
    model, optimizer, attachment = attached_ddp()
    train(model, optimizer, range(2))
    simulation = Simulation(size).train(range(2))
    del optimizer
    simulation.optimizer = adamw(simulation.model.parameters())
    train(model, adamw(model.parameters()), range(2, 5))
    simulation.train(range(2, 5)).check(model.parameters(), attachment)

    with pytest.raises(TypeError, match="does not support LBFGS"):
        optim.LBFGS(model.parameters()).step(lambda: 0)
    other = Model()
    train(other, adamw(other.parameters()), range(2), position=0)
    Simulation(1).train(range(2)).check(other.parameters())
    assert stretch_of(attachment) == pytest.approx(simulation.stretch)


@pytest.mark.ranks(2)
def test_its_hooks_see_the_users_settings_from_the_first_step():
    model, _, _ = attached_ddp()
    optimizer, seen = optim.SGD(model.parameters(), 0.1), []
    optimizer.register_step_post_hook(lambda *_: seen.append(optimizer.param_groups[0]["lr"]))
    train(model, optimizer, range(2))
    assert seen == [0.1, 0.1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapped_anew", [False, True])
def test_a_new_optimizer_is_left_alone_once_the_attached_ddp_is_not_in_use(size, wrapped_anew):
    """As in a second trainer, or when one rank goes on alone."""
    first, _kept, _ = attached_ddp()
    model = DistributedDataParallel(first.module) if wrapped_anew else first.module
    if not wrapped_anew:
        del first
    train(model, adamw(model.parameters()), range(2), position=None if wrapped_anew else 0)
    ranks = size if wrapped_anew else 1
    Simulation(ranks, tuned_for=ranks).train(range(2)).check(model.parameters())
