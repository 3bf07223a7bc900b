"""Adasum straight from its definition, in float64, and the data that tests share."""

import contextlib
import functools

import torch
import torch.distributed as dist

FLOATING = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TOLERANCE = {
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
    torch.float32: 1e-6,
    torch.float64: 1e-12,
}


def pair(a, b):
    aa, bb, ab = (a * a).sum(), (b * b).sum(), (a * b).sum()
    return (1 - ab / (2 * aa) if aa else 1) * a + (1 - ab / (2 * bb) if bb else 1) * b


def widen(inputs):
    return [each.detach().cpu().double() for each in inputs]


def tree(inputs):
    level = widen(inputs)
    while len(level) > 1:
        level = [functools.reduce(pair, level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0]


def ring(inputs):
    return functools.reduce(pair, widen(inputs))


def hierarchical(inputs, per_node):
    stacked = torch.stack(widen(inputs))
    return tree([node.mean(0) for node in stacked.split(per_node)])


def combined(inputs, algorithm, per_node):
    if algorithm == "hierarchical":
        return hierarchical(inputs, per_node)
    return ring(inputs) if algorithm == "ring" else tree(inputs)


def normalized(inputs, tuned_for=1):
    """The gradient that attach gives, and its length, or None where all inputs are zero."""
    blocks = [block.mean(0) for block in torch.stack(widen(inputs)).split(tuned_for)]
    squares = [block.square().sum() for block in blocks if block.any()]
    result = tree(blocks)
    if not squares:
        return result, None
    length = max(1.0, (result.norm() / torch.stack(squares).mean().sqrt()).item())
    return result / length, length


def gradients(size, shape, dtype=torch.float32, seed=0, scale=1.0):
    """Every rank's input: a shared direction, and noise of its own."""
    generator = torch.Generator().manual_seed(seed)
    shared = torch.randn(shape, generator=generator, dtype=torch.float64).sign()
    noise = torch.rand((size, *shared.shape), generator=generator, dtype=torch.float64)
    return [((shared + 1.8 * each - 0.9) * scale).to(dtype) for each in noise]


def assert_elements(result, expected, magnitudes, tolerance):
    """Each element may be off by `tolerance` times its own magnitude."""
    result = widen([result])[0]
    assert result.shape == expected.shape
    wrong = ~((result - expected).abs() <= tolerance * magnitudes)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} elements are wrong, first {wrong.nonzero()[0].tolist()}:"
        f" {result[wrong][0].item()} for {expected[wrong][0].item()}"
    )


def assert_adasum(result, inputs, expected=None, slack=1, rounded_to=None):
    expected = tree(inputs) if expected is None else expected
    # Rounding follows the terms of a sum, which may cancel.
    magnitudes = functools.reduce(torch.maximum, map(torch.abs, widen(inputs)), expected.abs())
    assert_elements(result, expected, magnitudes, slack * TOLERANCE[rounded_to or result.dtype])


def everyones(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def in_turn(rank):
    """Ranks run the block one after another, so nothing in it may need a peer."""
    store = dist.distributed_c10d._get_default_store()
    if rank > 0:
        store.wait([f"turn {rank}"])
    yield
    store.set(f"turn {rank + 1}", "")


def bits(tensor):
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def assert_same_on_all_ranks(*tensors):
    assert len(set(everyones(tuple(map(bits, tensors))))) == 1
