"""Functions of each element."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gemmd import _dtypes
from gemmd._graph.choices import all_wire_values, choose, wire_values
from gemmd._graph.operands import (
    Destination,
    Operand,
    Plain,
    as_plain,
    dtype_of,
    in_batch,
    result_type,
)
from gemmd._graph.value import OUTPUT, Slot
from gemmd._graph.view import View, broadcast
from gemmd._ops.base import OperationsBase, R, replayable
from gemmd._ops.products import Activation
from gemmd.v1 import program_pb2

FUNCTIONS = all_wire_values(program_pb2.Function)
_APPLIED = {name: wire for name, wire in FUNCTIONS.items() if name != "where"}
_ACTIVATIONS = wire_values(Activation, program_pb2.Function)

_TESTS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "not"}
_KEEP_BOOLEANS = {"minimum", "maximum", "and", "or", "xor", "where"}
_KEEP_INTEGERS = _KEEP_BOOLEANS | {
    *("add", "subtract", "multiply", "power", "floor_divide", "remainder"),
    *("relu", "negate", "abs", "sign", "floor", "ceil", "round"),
}
_NUMBERS = (bool, int, float, complex)


class Elementwise(OperationsBase[R]):
    @replayable
    def apply(
        self,
        function: str,
        x: Operand,
        y: Operand | None = None,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """A function of each element of `x`, or of `x` and `y` with NumPy's broadcasting.

        Args:
            function: A `Function` of program.proto in lower case, such as "exp" or "less".
            x: The first argument.
            y: The second, if the function has one. A Python number takes the other's type.
            out_dtype: The result's type. The default holds both arguments', but is bool for a
                comparison, float64 where integers give fractions, and uint8 for bool arithmetic.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result. It may be an argument, or overlap one.
        """
        choose("function", _APPLIED, function)
        return self._elementwise(function, (x,) if y is None else (x, y), keep, out, out_dtype)

    @replayable
    def where(
        self,
        condition: Operand,
        x: Operand,
        y: Operand,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """`x` where `condition` is not zero, else `y`. The rest is as in `apply`."""
        mask = as_plain("condition", condition)
        return self._elementwise("where", (x, y), keep, out, out_dtype, mask)

    @replayable
    def add(
        self, x: Operand, y: Operand, *, keep: bool = False, out: Destination | None = None
    ) -> R:
        """`x + y`, with NumPy's broadcasting. `out` may be `x` or `y`."""
        return self._elementwise("add", (x, y), keep, out)

    @replayable
    def subtract(
        self, x: Operand, y: Operand, *, keep: bool = False, out: Destination | None = None
    ) -> R:
        """`x - y`, as in `add`."""
        return self._elementwise("subtract", (x, y), keep, out)

    @replayable
    def multiply(
        self, x: Operand, y: Operand, *, keep: bool = False, out: Destination | None = None
    ) -> R:
        """`x * y`, as in `add`."""
        return self._elementwise("multiply", (x, y), keep, out)

    @replayable
    def divide(
        self, x: Operand, y: Operand, *, keep: bool = False, out: Destination | None = None
    ) -> R:
        """`x / y`, as in `add`."""
        return self._elementwise("divide", (x, y), keep, out)

    @replayable
    def sqrt(self, x: Operand, *, keep: bool = False, out: Destination | None = None) -> R:
        """The square root of each element."""
        return self._elementwise("sqrt", (x,), keep, out)

    @replayable
    def activate(
        self,
        x: Operand,
        activation: Activation,
        *,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """One of `gemm`'s activations, of each element."""
        choose("activation", _ACTIVATIONS, activation)
        return self._elementwise(activation, (x,), keep, out)

    def _elementwise(
        self,
        function: str,
        arguments: tuple[Operand, ...],
        keep: bool,
        out: Destination | None,
        out_dtype: DTypeLike | None = None,
        condition: Plain | None = None,
    ) -> R:
        tensors, dtype = _promoted(function, arguments)
        recorder = self._begin()
        op = program_pb2.ElementwiseOp(function=FUNCTIONS[function])
        if op.function > program_pb2.FUNCTION_SILU:
            recorder.require_arrays(f"the function {function!r}")
        operands = dict(zip(("x", "y"), tensors, strict=False))
        if condition is not None:
            operands["condition"] = recorder.in_type(condition, _dtypes.BOOL)
        shape = broadcast(*(tensor.shape for tensor in operands.values()))
        view = View.whole(result_type(dtype, out_dtype, out), shape)
        for name, tensor in operands.items():
            source = recorder.apart(tensor, out, in_place=name != "condition")
            recorder.place(in_batch(source, view.batch), getattr(op, name))
        if function in _TESTS and view.dtype != dtype:
            (truths,) = recorder.add(op, Slot(op.output, OUTPUT, view._replace(dtype=dtype)))
            return self._end(recorder, [recorder.convert(truths, view.dtype, keep, out)])[0]
        return self._end(recorder, recorder.add(op, Slot(op.output, OUTPUT, view, keep, out)))[0]


def _promoted(function: str, arguments: tuple[Any, ...]) -> tuple[list[Plain], _dtypes.DType]:
    """The arguments as arrays, and the result's type, in which Python numbers have no say."""
    tensors = [as_plain(name, value) for name, value in zip("xy", arguments, strict=False)]
    numbers = [index for index, value in enumerate(arguments) if type(value) in _NUMBERS]
    if len(numbers) == 1 and len(tensors) == 2:
        (index,) = numbers
        dtype = _dtypes.with_number(dtype_of(tensors[1 - index]), arguments[index])
    else:
        dtype = _dtypes.promote(dtype_of(tensors[0]), dtype_of(tensors[-1]))
    if function in _TESTS:
        for index in numbers:  # An integer is compared by its value, whether it fits or not.
            exact = _dtypes.is_integer(dtype) and tensors[index].dtype == _dtypes.I64
            carrier = _dtypes.F64 if _dtypes.is_integer(dtype) else dtype
            tensors[index] = np.array(arguments[index], _dtypes.I64 if exact else carrier)
        return tensors, _dtypes.BOOL
    if _dtypes.is_integer(dtype) and function not in _KEEP_INTEGERS:
        dtype = _dtypes.F64
    elif dtype == _dtypes.BOOL and function not in _KEEP_BOOLEANS:
        dtype = _dtypes.U8
    for index in numbers:  # The server computes narrower floats in float32.
        carrier = dtype if _dtypes.is_integer(dtype) else _dtypes.promote(dtype, _dtypes.F32)
        tensors[index] = np.array(arguments[index], carrier)
    return tensors, dtype
