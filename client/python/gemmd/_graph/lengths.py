"""Arithmetic on the lengths and strides of axes.

A length that each call of a prepared program chooses is None in a shape. In a view it is a multiple
of one of three huge primes, which stand for the stored batch, rows and columns. Ordinary integer
arithmetic then tells what holds for every call, and `substitute` puts in the lengths of one.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

OPEN_BATCH, OPEN_ROWS, OPEN_COLS = 2**521 - 1, 2**127 - 1, 2**61 - 1


def is_open(number: int) -> bool:
    return abs(number) >= OPEN_COLS


def substitute(number: int, values: Mapping[int, int]) -> int:
    """`values` has the length that each prime stands for."""
    terms = [x for count in range(len(values)) for x in itertools.combinations(values, count + 1)]
    rest, result = abs(number), 0
    for primes in sorted(terms, key=math.prod, reverse=True):
        times, rest = divmod(rest, math.prod(primes))
        result += times * math.prod(values[prime] for prime in primes)
    return result + rest if number >= 0 else -result - rest


def packed_strides(lengths: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for length in reversed(lengths):
        strides.append(stride)
        stride *= length or 1
    return tuple(reversed(strides))


def runs(lengths: Iterable[int], strides: Iterable[int]) -> list[tuple[int, int]]:
    """The fewest axes, each a length and a stride, that visit the same elements in that order."""
    result: list[tuple[int, int]] = []
    for length, stride in zip(lengths, strides, strict=True):
        if length == 1:
            continue
        if result and result[-1][1] == length * stride:
            result[-1] = result[-1][0] * length, stride
        else:
            result.append((length, stride))
    return result


def strides_for(target: Sequence[int], source: list[tuple[int, int]]) -> tuple[int, ...] | None:
    """Cuts `runs` into axes of the `target` lengths. None if an axis would straddle two runs."""
    strides, left, stride = [], 1, 1
    for length in reversed(target):
        if left == 1 and length != 1:
            left, stride = source.pop()
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return tuple(reversed(strides))
