"""Matrix products."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from gemmd import _dtypes
from gemmd._graph.array import Array
from gemmd._graph.choices import choose, wire_values
from gemmd._graph.operands import (
    Destination,
    Operand,
    Tensor,
    as_matrix,
    as_plain,
    as_tensor,
    broadcast_to,
    dtype_of,
    in_batch,
    is_quantized,
    result_type,
)
from gemmd._graph.recipes import Recipe
from gemmd._graph.recorder import Recorder, transpose_of
from gemmd._graph.value import Locator, Slot
from gemmd._graph.view import Shape, View, broadcast
from gemmd._ops.base import OperationsBase, R, replayable
from gemmd._ops.quantization import Quantization, amax_slot, record_quantization
from gemmd.v1 import gemm_pb2, matrix_pb2

Activation: TypeAlias = Literal["relu", "gelu_tanh", "gelu_erf", "silu"]
Precision: TypeAlias = Literal["full", "tf32", "split"]

_Single: TypeAlias = gemm_pb2.GemmRequest | gemm_pb2.GemmStridedBatchedRequest

ACTIVATIONS: dict[Activation | None, gemm_pb2.Activation] = {
    None: gemm_pb2.ACTIVATION_UNSPECIFIED,
    **wire_values(Activation, gemm_pb2.Activation),
}
PRECISIONS: dict[Precision, gemm_pb2.Precision] = wire_values(Precision, gemm_pb2.Precision, "full")
_D = operator.attrgetter("d")
_PRE_ACTIVATION = operator.attrgetter("pre_activation")


class Products(OperationsBase[R]):
    @replayable
    def matmul(
        self,
        a: Operand,
        b: Operand,
        *,
        precision: Precision = "full",
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """`a @ b`, with the shapes, broadcasting and result types of `numpy.matmul`.

        Args:
            a: The left operand.
            b: The right operand.
            precision: "tf32" lets float32 operands be rounded to a 10-bit mantissa, for speed.
                "split" lets tensor cores multiply them in parts, with no loss of accuracy.
            out_dtype: The result's type. Two FP8, FP4 or quantized operands give float32.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result.
        """
        recorder = self._begin()
        product = _Product.of(a, b)
        dtype = result_type(_numpy_type(product.a, product.b), out_dtype, out)
        request = _request_for(product)
        request.precision = choose("precision", PRECISIONS, precision)
        product.place(recorder, request)
        if dtype == _dtypes.BOOL:  # No product is written as that, so it is counted first.
            counted = _dtypes.promote(_numpy_type(product.a, product.b), _dtypes.I32)
            (counts,) = recorder.add(request, Slot(request.output, _D, product.result(counted)))
            return self._end(recorder, [recorder.convert(counts, dtype, keep, out)])[0]
        slot = Slot(request.output, _D, product.result(dtype), keep, out)
        return self._end(recorder, recorder.add(request, slot))[0]

    @replayable
    def gemm(
        self,
        a: Operand,
        b: Operand,
        c: Operand | None = None,
        *,
        alpha: Operand = 1,
        beta: Operand | None = None,
        bias: Operand | None = None,
        activation: Activation | None = None,
        precision: Precision = "full",
        quantize: Recipe | Quantization | None = None,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
        pre_activation_out: Destination | None = None,
        amax_out: Destination | None = None,
    ) -> R:
        """`activation(alpha * a @ b + beta * c + bias)`, with `matmul`'s shapes.

        Args:
            a: The left operand.
            b: The right operand.
            c: The addend, which is broadcast to the result's shape.
            alpha: A number, or an array of one element, which may be on the server.
            beta: Likewise. The default is 1 with `c`, else 0.
            bias: A vector or row that is added to every row, or a column added to every column.
            activation: Applied last.
            precision: As in `matmul`.
            quantize: Makes the result quantized.
            out_dtype: The result's type. The default is that of `c`; without it, as in `matmul`,
                except that two 8-bit integer operands give int32.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result. It may be `c`.
            pre_activation_out: Receives the value before the activation.
            amax_out: With `quantize`, receives the largest magnitude of each matrix, as float32.
        """
        recorder = self._begin()
        product = _Product.of(a, b)
        request = _request_for(product)
        settings = _Settings(alpha, beta, activation, precision, quantize, out_dtype, keep)
        settings.record(recorder, request, has_c=c is not None)
        product.place(recorder, request)
        slots = settings.record_problem(
            recorder, request, product, c, bias, out, pre_activation_out, amax_out
        )
        return self._end(recorder, recorder.add(request, *slots)[:1])[0]

    def gemm_array(
        self,
        a: Sequence[Operand],
        b: Sequence[Operand],
        c: Sequence[Operand] | None = None,
        *,
        alpha: Operand = 1,
        beta: Operand | None = None,
        bias: Sequence[Operand | None] | None = None,
        activation: Activation | None = None,
        precision: Precision = "full",
        quantize: Recipe | Quantization | None = None,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Sequence[Destination] | None = None,
        pre_activation_out: Sequence[Destination] | None = None,
        amax_out: Sequence[Destination] | None = None,
    ) -> list[R]:
        """`gemm` for each entry of the lists, in one call.

        The matrices may differ in shape, but those of one list have one type.
        """
        lists: dict[str, Sequence[Any] | None] = {
            "b": b,
            "c": c,
            "bias": bias,
            "out": out,
            "pre_activation_out": pre_activation_out,
            "amax_out": amax_out,
        }
        for name, entries in lists.items():
            if entries is not None and len(entries) != len(a):
                raise ValueError(f"{name} has {len(entries)} entries but a has {len(a)}")
        rows = zip(*([None] * len(a) if v is None else v for v in lists.values()), strict=True)

        recorder = self._begin()
        request = gemm_pb2.GemmArrayRequest()
        settings = _Settings(alpha, beta, activation, precision, quantize, out_dtype, keep)
        settings.record(recorder, request, has_c=c is not None)
        products = [_Product.of(*pair, swap=False) for pair in zip(a, b, strict=True)]
        lefts = with_one_transpose(recorder, [product.a for product in products])
        rights = with_one_transpose(recorder, [product.b for product in products])
        slots: list[Slot] = []
        positions = []
        for index, (_, *rest) in enumerate(rows):
            problem = request.problems.add()
            request.transpose_a = recorder.place_as_stored(lefts[index], problem.a)
            request.transpose_b = recorder.place_as_stored(rights[index], problem.b)
            positions.append(len(slots))
            for slot in settings.record_problem(recorder, problem, products[index], *rest):
                slot.locate = _in_result(index, slot.locate)
                slots.append(slot)
        values = recorder.add(request, *slots)
        return self._end(recorder, [values[position] for position in positions])


@dataclasses.dataclass(slots=True)
class _Product:
    """Operands as matrices with equal inner sides, and the shape that NumPy gives the result."""

    a: Tensor
    b: Tensor
    batch: Shape
    shape: Shape

    @staticmethod
    def of(left: Operand, right: Operand, swap: bool = True) -> "_Product":
        """With `swap`, a matrix times a vector is turned round, so that the result is a row."""
        a, b = as_tensor(left), as_tensor(right)
        a_shape, b_shape = a.shape, b.shape
        if not a_shape or not b_shape or a_shape[-1] != b_shape[-2:][0]:
            raise ValueError(
                f"cannot multiply a of shape {a_shape} by b of shape {b_shape}: "
                "the last axis of a must be as long as the rows of b"
            )
        if len(a_shape) == len(b_shape) == 2:
            return _Product(a, b, (), (a_shape[0], b_shape[1]))
        if not swap:
            raise ValueError(f"gemm_array takes matrices, not shapes {a_shape} and {b_shape}")
        batch = broadcast(a_shape[:-2], b_shape[:-2])
        shape = batch + a_shape[-2:-1] + b_shape[1:][-1:]
        a, b = in_batch(a, batch), in_batch(b, batch)
        return (
            _Product(b, a.mT, batch, shape) if len(b_shape) == 1 else _Product(a, b, batch, shape)
        )

    @property
    def stored(self) -> Shape:
        return (*self.batch, self.a.shape[-2], self.b.shape[-1])

    def result(self, dtype: _dtypes.DType, quantized: bool = False) -> View:
        view = View.whole(dtype, self.stored, quantized)
        return view if quantized and self.batch else view.seen_as(self.shape)

    def place(self, recorder: Recorder, request: _Single) -> None:
        request.transpose_a = recorder.place_as_stored(self.a, request.a)
        request.transpose_b = recorder.place_as_stored(self.b, request.b)

    def addend(self, recorder: Recorder, c: Tensor) -> Tensor:
        """`c` as the server's batch of matrices."""
        if isinstance(c, Array) and self.shape == self.stored and c.shape[-2:] == self.shape[-2:]:
            return in_batch(c, self.batch)
        return recorder.reshape(broadcast_to(c, self.shape), self.stored)


@dataclasses.dataclass(slots=True)
class _Settings:
    """The arguments that every problem of a request shares."""

    alpha: Operand
    beta: Operand | None
    activation: Activation | None
    precision: Precision
    quantize: Recipe | Quantization | None
    out_dtype: DTypeLike | None
    keep: bool
    element_type: _dtypes.DType | None = None

    def record(
        self, recorder: Recorder, request: _Single | gemm_pb2.GemmArrayRequest, has_c: bool
    ) -> None:
        request.activation = choose("activation", ACTIVATIONS, self.activation)
        request.precision = choose("precision", PRECISIONS, self.precision)
        _record_scalar(recorder, "alpha", self.alpha, request.alpha)
        _record_scalar(
            recorder, "beta", int(has_c) if self.beta is None else self.beta, request.beta
        )
        if self.quantize is not None:
            self.element_type = record_quantization(recorder, self.quantize, request.quantization)

    def record_problem(
        self,
        recorder: Recorder,
        problem: _Single | gemm_pb2.GemmProblem,
        product: _Product,
        c: Operand | None,
        bias: Operand | None,
        out: Destination | None,
        pre_activation_out: Destination | None,
        amax_out: Destination | None,
    ) -> list[Slot]:
        """Fills in all but A and B. The first slot is D's."""
        dtype = gemm_type(product.a, product.b)
        if c is not None:
            addend = as_plain("c", c)
            dtype = _dtypes.result_with_addend(dtype, dtype_of(addend))
            recorder.place(product.addend(recorder, addend), problem.c)
        if bias is not None:
            recorder.place(in_batch(as_plain("bias", bias), product.batch), problem.bias)

        dtype = result_type(self.element_type or dtype, self.out_dtype, out)
        view = product.result(dtype, quantized=self.quantize is not None)
        slots = [Slot(problem.output, _D, view, self.keep, out)]
        if pre_activation_out is not None:
            view = product.result(dtype_of(pre_activation_out))
            slots.append(
                Slot(problem.pre_activation, _PRE_ACTIVATION, view, out=pre_activation_out)
            )
        if amax_out is not None:
            slots.append(amax_slot(problem.amax, product.batch, amax_out))
        return slots


def _numpy_type(a: Tensor, b: Tensor) -> _dtypes.DType:
    return _dtypes.promote(*(_dtypes.E4M3 if is_quantized(x) else dtype_of(x) for x in (a, b)))


def gemm_type(a: Tensor, b: Tensor) -> _dtypes.DType:
    """NumPy's result type, except that two 8-bit integers give int32."""
    dtype = _numpy_type(a, b)
    narrow = _dtypes.is_integer(dtype) and a.dtype.itemsize == b.dtype.itemsize == 1
    return _dtypes.I32 if narrow else dtype


def _request_for(product: _Product) -> _Single:
    return gemm_pb2.GemmStridedBatchedRequest() if product.batch else gemm_pb2.GemmRequest()


def _record_scalar(
    recorder: Recorder, name: str, value: Operand, scalar: matrix_pb2.Scalar
) -> None:
    tensor = as_plain(name, value)
    if tensor.size != 1:
        raise ValueError(f"{name} has shape {tensor.shape}; it must have one element")
    if isinstance(tensor, Array):
        recorder.place(as_matrix(tensor), scalar.matrix)
    elif _dtypes.is_integer(tensor.dtype):
        scalar.integer = int(tensor.item())
    elif tensor.dtype.kind == "c":
        number = complex(tensor.item())
        scalar.complex.real, scalar.complex.imag = number.real, number.imag
    else:
        scalar.real = float(tensor.item())


def with_one_transpose(recorder: Recorder, operands: list[Tensor]) -> list[Tensor]:
    """A list has one transpose for all its entries, so views that disagree are copied."""
    if len({transpose_of(operand) for operand in operands}) <= 1:
        return operands
    return [recorder.upright(operand) for operand in operands]


def _in_result(index: int, locate: Locator) -> Locator:
    return lambda response: locate(response.results[index])
