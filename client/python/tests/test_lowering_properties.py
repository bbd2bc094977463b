"""Seeded chains of views, writes and ops that fuse, through the lowering, against PyTorch.

Every value in a chain is a small whole number, so the answers must be equal in any type.
"""

import os
import random

import pytest
import torch
from torch.nn import functional as nnf
from torch.testing import assert_close

from gemmd.torch._lowering.function import Lowered
from gemmd.torch._lowering.nodes import Node, constant
from gemmd.torch._lowering.store import Store
from gemmd.torch._tensors import CPU, to_tensor

CHAINS = int(os.environ.get("GEMMD_CHAINS", "400"))
TYPES = [*[torch.float32] * 6, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.bool]
SIDES = [1, 2, 2, 3, 3, 3, 4]


def axis(r, x):
    return r.randrange(-x.dim(), x.dim())


def part(r, x):
    def one(length):
        cut = slice(r.choice([None, 1, -2]), r.choice([None, None, -1, 9]), r.choice([1, 1, 2]))
        return r.choice([slice(None), cut, cut, r.randrange(-length, length)])

    return x[tuple(one(length) for length in x.shape)]


def places(r, x, dim):
    """Distinct, so that the order of writes does not matter."""
    return torch.tensor(r.sample(range(x.shape[dim]), r.randint(1, x.shape[dim])))


def below(y, length):
    """With an axis, as PyTorch reads an index without one at once."""
    return torch.atleast_1d(y).long() % length


def assign(r, x, y):
    dim = axis(r, x) % x.dim()
    x[(*[slice(None)] * dim, places(r, x, dim) - r.choice([0, x.shape[dim]]))] = y.clone()
    return x


def operand(r, y):
    return r.choice([y, y, r.choice([0, 1, 2, -1, 1.0, True])])


# Each takes a source of choices, which gives the same ones in every run, and three earlier values.
STEPS = {
    "part": lambda r, x, y, z: part(r, x),
    "permute": lambda r, x, y, z: x.permute(r.sample(range(x.dim()), x.dim())),
    "unsqueeze": lambda r, x, y, z: x.unsqueeze(r.randint(0, x.dim())),
    "squeeze": lambda r, x, y, z: x.squeeze(),
    "reshape": lambda r, x, y, z: x.reshape(r.choice([(-1,), (2, -1), (-1, 3), y.shape])),
    "flatten": lambda r, x, y, z: x.flatten(axis(r, x)),
    "expand": lambda r, x, y, z: x.expand(r.choice([y.shape, (2, *x.shape)])),
    "split": lambda r, x, y, z: r.choice(x.split(2, axis(r, x))),
    "contiguous": lambda r, x, y, z: x.contiguous(),
    "clone": lambda r, x, y, z: x.clone(),
    "convert": lambda r, x, y, z: x.to(r.choice(TYPES)),
    "fill": lambda r, x, y, z: torch.full_like(x, r.choice([0, 1, 2])),
    "count": lambda r, x, y, z: torch.arange(r.choice(SIDES), dtype=x.dtype),
    "add": lambda r, x, y, z: x + operand(r, y),
    "subtract": lambda r, x, y, z: operand(r, y) - x,
    "multiply": lambda r, x, y, z: x * operand(r, y),
    "divide": lambda r, x, y, z: x / r.choice([1, -1, 0.5]),
    "power": lambda r, x, y, z: x ** r.choice([0, 1, 2]),
    "unary": lambda r, x, y, z: r.choice([torch.relu, torch.neg, torch.sign, torch.abs])(x),
    "compare": lambda r, x, y, z: r.choice([torch.ge, torch.lt, torch.eq])(x, operand(r, y)),
    "logic": lambda r, x, y, z: r.choice([torch.bitwise_and, torch.bitwise_or])(x, operand(r, y)),
    "clamp": lambda r, x, y, z: x.clamp(r.choice([None, 0, -1]), r.choice([0, 1, 2])),
    "where": lambda r, x, y, z: torch.where(z > 0, x, operand(r, y)),
    "product": lambda r, x, y, z: x @ y,
    "product and addend": lambda r, x, y, z: (x @ y.mT) * r.choice([1, 2]) + z,
    "linear": lambda r, x, y, z: nnf.linear(x, y, r.choice([z.to(x.dtype), None])).relu(),
    "reduce": lambda r, x, y, z: r.choice([torch.sum, torch.amax, torch.argmin, torch.any])(
        x, axis(r, x), r.random() < 0.5
    ),
    "reduce axes": lambda r, x, y, z: x.sum(r.sample(range(x.dim()), 2), dtype=r.choice(TYPES)),
    "running sum": lambda r, x, y, z: x.cumsum(axis(r, x)),
    "largest": lambda r, x, y, z: x.topk(r.randint(1, 2), axis(r, x)).values,
    "join": lambda r, x, y, z: torch.cat([x, y], axis(r, x)),
    "repeat": lambda r, x, y, z: x.repeat([r.choice([1, 2]) for _ in x.shape]),
    "pad": lambda r, x, y, z: nnf.pad(x, (r.randint(-1, 2), r.randint(-1, 2)), value=1),
    "flip": lambda r, x, y, z: x.flip(axis(r, x)),
    "select": lambda r, x, y, z: x.index_select(dim := axis(r, x), places(r, x, dim)),
    "index": lambda r, x, y, z: x[below(y, len(x)) - r.choice([0, len(x)])],
    "two indices": lambda r, x, y, z: x[below(y, len(x)), ..., below(z, x.shape[-1])],
    "gather": lambda r, x, y, z: x.gather(dim := axis(r, x), below(y, x.shape[dim])),
    "local op": lambda r, x, y, z: x.sort(axis(r, x)).values,
    "local view": lambda r, x, y, z: x.diagonal().clone(),
    "add in place": lambda r, x, y, z: x.add_(operand(r, y.clone())),
    "multiply in place": lambda r, x, y, z: part(r, x).mul_(operand(r, y.clone())),
    "copy": lambda r, x, y, z: part(r, x).copy_(y.clone()),
    "zero": lambda r, x, y, z: part(r, x).zero_(),
    "mask": lambda r, x, y, z: x.masked_fill_(y > 0, 1),
    "assign": lambda r, x, y, z: assign(r, x, y),
    "index copy": lambda r, x, y, z: x.index_copy_(dim := axis(r, x), places(r, x, dim), y.clone()),
}


def run(chain, arguments):
    values = list(arguments)
    for name, seed in chain:
        r = random.Random(seed)
        operands = r.choices(values, [2 ** (i / 2) for i in range(len(values))], k=3)
        values.append(STEPS[name](r, *operands))
    return values


def is_fair(chain, arguments):
    """Whether PyTorch runs it twice over, with exact values and no write to a repeated element."""
    arguments = [one.clone() for one in arguments]
    for _ in range(2):
        try:
            values = run(chain, arguments)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return False
        if any(x.numel() > 500 or x.dim() > 5 or (x.double().abs() > 60).any() for x in values):
            return False
        if any(0 in x.stride() and x._version for x in values):
            return False
    return True


def draw(r):
    """Arguments, a chain, and which of its values are results."""
    shapes = [r.choices(SIDES, k=r.choice([0, 1, 2, 2, 2, 3])) for _ in range(3)]
    generator = torch.Generator().manual_seed(r.getrandbits(32))
    arguments = [
        torch.randint(-2, 3, r.choice(shapes), generator=generator).to(r.choice(TYPES))
        for _ in range(4)
    ]
    chain = []
    for _ in range(r.randint(2, 12)):
        name = r.choice(list(STEPS))
        tries = ([*chain, (name, r.getrandbits(32))] for _ in range(6))
        chain = next((one for one in tries if is_fair(one, arguments)), chain)
    count = len(arguments) + len(chain)
    return arguments, chain, [count - 1, *r.sample(range(count), r.randint(0, 2))]


def check(gpu, seed):
    r = random.Random(seed)
    ours, chain, wanted = draw(r)

    def function(*given):
        values = run(chain, given)
        return [values[index] for index in wanted]

    theirs = [one.clone() for one in ours]
    written = [one.clone() for one in ours]
    function(*written)
    leaves, state = {}, {}
    # `load`, which keeps state on the server, refuses local ops.
    is_local = Lowered(function, ours, {}).plan.local
    for index, one in enumerate(ours):
        kind = r.choice(["input", "weight"] if is_local else ["input", "weight", "resident"])
        if kind == "resident":
            array = state[index] = gpu.put(one)
            settings = {"find": lambda array=array: array}
            leaves[index] = Node("resident", (), tuple(one.shape), one.dtype, settings)
        elif kind == "weight" and not written[index]._version:
            leaves[index] = constant(one, weight=True)
    lowered = Lowered(function, ours, leaves)
    lowered.plan.prepare(Store(gpu, None, "full"))
    for _ in range(2):
        results, expected = lowered(ours), function(*theirs)
        after = [to_tensor(state[i].numpy(), CPU) if i in state else x for i, x in enumerate(ours)]
        assert_close([*results, *after], [*expected, *theirs], atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.* is deprecated")
def test_random_chains_agree_with_pytorch(gpu):
    for seed in range(CHAINS):
        try:
            check(gpu, seed)
        except Exception as error:
            error.add_note(f"seed {seed}: {draw(random.Random(seed))[1]}")
            raise
