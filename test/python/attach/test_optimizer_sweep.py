"""Every optimizer of timm, pytorch_optimizer, schedulefree and torchao: `make test-optimizers`.

Each is stretched by the rule, or refused. With -s, it prints which.
"""

import inspect
from functools import partial

import pytest
import torch

from support.optimizers import STRETCH, Run, check_one_step, check_settled, settings_in_step

pytestmark = [pytest.mark.sweep, pytest.mark.transports("shared")]


# In a small tensor, one element that rounds to another 8-bit moment is beyond the tolerance.
SIDES = {"pytorch_optimizer.flashadamw": 64}


def in_muon_group(kind, parameters, lr):
    return kind([{"params": parameters, "use_muon": True, "lr": lr}])


def makers():
    import pytorch_optimizer
    import schedulefree
    import timm.optim

    found = {
        f"timm.{name}": partial(timm.optim.create_optimizer_v2, opt=name, lr=1e-4)
        for name in [*timm.optim.list_optimizers(), "lookahead_adamw"]
    }
    found["timm.adafactor(lr=None)"] = partial(timm.optim.Adafactor, warmup_init=True)
    for name in pytorch_optimizer.get_supported_optimizers():
        kind = pytorch_optimizer.load_optimizer(name)
        make = partial(in_muon_group, kind) if "use_muon" in inspect.getsource(kind) else kind
        found[f"pytorch_optimizer.{name}"] = partial(make, lr=1e-4)
    for name, each in inspect.getmembers(schedulefree, inspect.isclass):
        if issubclass(each, torch.optim.Optimizer):
            found[f"schedulefree.{name}"] = partial(each, lr=1e-4)
    return found


def outcome(make, rank, side):
    try:
        plain = Run(make)
        if not torch.stack([plain.step() for _ in range(12)]).any():
            return "does not move here"
    except Exception:
        return "does not step here"
    try:
        changed = settings_in_step(Run(make, rank))
    except TypeError as error:
        if "adasum: attach" not in str(error):
            raise
        return "refused"
    try:
        check_settled(make, rank, settling=96, tolerance=0.06, side=side)
    except AssertionError:
        check_one_step(make, rank, tolerance=0.06)
    momentum = changed.keys() & {"betas", "momentum", "beta1"}
    return "stretched, with momentum" if momentum else "stretched"


@pytest.mark.ranks(2, limit=3000)
@pytest.mark.parametrize("package", ["timm", "pytorch_optimizer", "schedulefree"])
def test_each_is_stretched_or_refused(rank, package):
    outcomes = {}
    for name, make in makers().items():
        if name.startswith(f"{package}."):
            try:
                result = outcome(make, rank, SIDES.get(name, 4))
            except AssertionError:
                result = "WRONG"
            outcomes.setdefault(result, []).append(name.removeprefix(f"{package}."))
    for result, names in outcomes.items() if rank == 0 else []:
        print(f"\n{package}, {result} ({len(names)}): {' '.join(names)}")
    assert "WRONG" not in outcomes
    assert outcomes.keys() & {"stretched", "stretched, with momentum"}


@pytest.mark.ranks(2, limit=3000)
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_low_bit_adamw(rank, name):
    import torchao.optim

    make = partial(getattr(torchao.optim, name), lr=1e-3)
    tolerance = 0.1 if name == "AdamW4bit" else 0.05  # its moments' rounding depends on the betas
    ours, _ = check_settled(make, rank, tolerance=tolerance, side=64, dtype=torch.float32)
    assert float(settings_in_step(ours)["betas"][0]) == pytest.approx(0.9**STRETCH)
    # A slightly different stretch must not have it compile anew.
    with torch.compiler.set_stance("fail_on_recompile"):
        ours.module.across *= 0.9
        ours.step()
