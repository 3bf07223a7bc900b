"""The two options that the hook and the optimizer share."""

import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from support import reference
from support.reference import assert_same_on_all_ranks, gradients
from support.training import OPS, RULES
from torch_adasum import DistributedOptimizer, HookState, adasum_hook

pytestmark = pytest.mark.transports("shared")

WIRES = [torch.float16, torch.bfloat16]


class Given(nn.Module):
    """Its gradients are its arguments."""

    def __init__(self, layers):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros_like(layer) for layer in layers)

    def forward(self, *layers):
        return sum((a * b).sum() for a, b in zip(self.weights, layers, strict=True))


def reduce(through, layers, **arguments):
    """Returns the reduced layers, and a function that gives the insight into each."""
    model = Given(layers)
    if through == "hook":
        owner, ddp = HookState(**arguments), DistributedDataParallel(model)
        ddp.register_comm_hook(owner, adasum_hook)
        ddp(*layers).backward()
        results = [weight.grad for weight in model.weights]
    else:
        plain = torch.optim.SGD(model.parameters(), 1, maximize=True)
        owner = DistributedOptimizer(plain, OPS[through], **arguments)
        model(*layers).backward()
        owner.step()
        results = [weight.detach() for weight in model.weights]
    return results, lambda: [owner.insight()[weight] for weight in model.weights]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("through", ["hook", *OPS])
@pytest.mark.parametrize("wire", WIRES, ids=str)
def test_compression_keeps_tiny_and_huge_layers_side_by_side(rank, size, through, wire):
    layers = [
        [each * 4**r for r, each in enumerate(gradients(size, shape, scale=scale))]
        for shape, scale in [((999,), 1e-30), ((3, 5), 1e-8), ((), 1), ((7,), 1e25)]
    ]
    layers += [gradients(size, (0,)), gradients(size, (4,), scale=0)]
    results, _ = reduce(through, [each[rank] for each in layers], compression=wire)
    for result, inputs in zip(results, layers, strict=True):
        expected = RULES.get(through, reference.tree)(reference.widen(inputs))
        reference.assert_adasum(result, inputs, expected, slack=2, rounded_to=wire)
    assert_same_on_all_ranks(*results)
    # Nothing that had passed through 16 bits could have these low bits set.
    assert not (results[1].view(torch.int32) & 0x1FFF).any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, 2.0**-140), (torch.float32, 2.0**127), (torch.float64, 2.0**-300)],
    ids=str,
)
def test_float16_reaches_the_ends_of_the_range(rank, dtype, scale):
    layer = torch.tensor([scale, scale * rank], dtype=dtype)
    (result,), _ = reduce("adasum", [layer], compression=torch.float16)
    assert result.tolist() == [1.25 * scale, 0.75 * scale]


@pytest.mark.ranks(2)
def test_float16_has_room_for_a_result_far_above_every_input(rank):
    a, b = torch.full((40_000,), 2.0**-8), torch.ones(40_000)
    a[0], b[0] = 1, 0
    (result,), _ = reduce("hook", [[a, b][rank]], compression=torch.float16)
    assert result[0] < -40
    torch.testing.assert_close(result.double(), reference.tree([a, b]), rtol=2e-3, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wire", WIRES, ids=str)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_compression_hides_no_overflow_and_spreads_none(rank, wire, bad):
    layers = [torch.tensor([bad if rank else 1, 1.0]), torch.tensor([1.0, rank])]
    (spoiled, healthy), _ = reduce("hook", layers, compression=wire)
    assert not spoiled.isfinite().any()
    assert healthy.tolist() == [1.25, 0.75]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("through", ["hook", "adasum"])
@pytest.mark.parametrize("wire", [None, torch.float16], ids=str)
def test_insight_places_each_layer_between_the_mean_and_the_sum(rank, size, through, wire):
    mixed = gradients(size, (50,))
    layers = [torch.ones(4), torch.eye(size)[rank], mixed[rank], torch.zeros(2)]
    _, insight = reduce(through, layers, compression=wire, insight=True)
    ratio = reference.tree(mixed).square().sum() / torch.stack(mixed).square().sum()
    between = (ratio.item() - 1 / size) / (1 - 1 / size)
    assert insight() == pytest.approx([0, 1, between, math.nan], abs=1e-3, nan_ok=True)


@pytest.mark.ranks(4, algorithm="hierarchical", ranks_per_node=2)
def test_hierarchical_insight_compares_nodes(rank):
    _, insight = reduce("hook", [torch.ones(2), torch.eye(2)[rank // 2]], insight=True)
    assert insight() == pytest.approx([0, 1])


@pytest.mark.ranks(1)
@pytest.mark.parametrize("through", ["hook", "adasum"])
def test_insight_must_be_asked_for_and_needs_peers(through):
    with pytest.raises(RuntimeError, match="needs insight=True"):
        reduce(through, [torch.ones(2)])[1]()
    assert math.isnan(reduce(through, [torch.ones(2)], insight=True)[1]()[0])


@pytest.mark.ranks(2)
def test_insight_is_of_the_latest_reduction_and_one_rank_may_read_it(rank):
    model, state = Given([torch.zeros(2), torch.zeros(2)]), HookState(insight=True)
    ddp = DistributedDataParallel(model, bucket_cap_mb=1e-6)
    ddp.register_comm_hook(state, adasum_hook)
    assert state.insight() == {}
    layers, expected = [torch.ones(2), torch.eye(2)[rank]], [0, 1]
    for _ in range(3):
        ddp.zero_grad()
        ddp(*layers).backward()
        if rank == 0:
            assert [state.insight()[weight] for weight in model.weights] == expected
        layers, expected = layers[::-1], expected[::-1]
