"""Where a call of NumPy's runs: in a value's program, at once on the server, or here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import numpy as np

from gemmd import _dtypes
from gemmd._errors import Error
from gemmd._graph import downloads
from gemmd._graph.host import unwrapped
from gemmd._graph.numpy_api import functions, reductions
from gemmd._graph.numpy_api.base import Steps, UnsupportedError, is_remote
from gemmd._graph.numpy_api.ufuncs import Translation

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def evaluate(record: Callable[[Steps], Any], operands: object, keep: bool = True) -> Any:
    """Records steps in the program of a `Value` among the operands, or else runs them as one call.

    The result of that call stays on the server with `keep`.
    """
    leader = _leader(operands)
    if not leader._resident:
        return record(leader._owner)
    program = leader._owner.program()
    result = record(program)
    if not result._resident:
        return program.run(result._kept() if keep else result)
    return result if keep else result.numpy()[()]  # It is only a view.


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], settings: dict[str, Any]
) -> Any:
    outs = settings.get("out", ())
    with _unless_unsupported():
        if method == "__call__" and settings.keys() <= {"out"} and ufunc.nout == 1:
            return _on_server(ufunc, inputs, outs[0] if outs else None)
        if function := reductions.OF_UFUNCS.get((ufunc, method)):
            given = {"axis": 0, **settings}
            return evaluate(lambda x: functions.record(x, function, inputs, given), (inputs, outs))
    if ufunc is np.negative and method == "__call__" and not settings:
        return inputs[0] * -1  # An older server can do that much.
    if method == "at":
        raise TypeError(f"numpy.{ufunc.__name__}.at cannot take an array on the server")
    with downloads.caused_by(f"numpy.{ufunc.__name__}"):
        copies = {name: _replaced(value, np.asarray) for name, value in settings.items()}
        results = getattr(ufunc, method)(*_replaced(inputs, np.asarray), **copies)
    if not any(map(is_remote, outs)):
        return results
    results = list(results) if len(outs) > 1 else [results]
    for index, out in enumerate(outs):
        if is_remote(out):
            out[...], results[index] = results[index], out
    return tuple(results) if len(outs) > 1 else results[0]


def call_function(
    function: Callable[..., Any], arguments: tuple[Any, ...], settings: dict[str, Any], keep: bool
) -> Any:
    """Without `keep`, the result for a `RemoteArray` is NumPy's own, as it always has been."""
    name = f"{function.__module__}.{function.__name__}"
    if function in functions.OF_THE_FORM:
        return _in_numpy(function, arguments, settings, _stand_in)
    with _unless_unsupported():
        operands = arguments, list(settings.values())
        result = evaluate(
            lambda steps: functions.record(steps, function, arguments, settings), operands, keep
        )
        if is_remote(result):
            return result
        downloads.note_result(name, result.nbytes)
        typed = len(arguments) > 2 or settings.get("dtype") is not None
        unsigned = function in reductions.UNSIGNED and _leader(operands).dtype == _dtypes.U8
        return result.astype(np.uint64) if unsigned and not typed else result
    with downloads.caused_by(name):
        return _in_numpy(function, arguments, settings, _read_only)


def _on_server(ufunc: np.ufunc, inputs: tuple[Any, ...], out: Any) -> Any:
    leader = _leader((inputs, out))
    place = {"keep": leader._resident} if out is None else {"out": out}
    if out is not None and not leader._resident:  # It would be written at some later time.
        raise TypeError("a ufunc of a Value takes no out; use the program's own operations")
    if ufunc is np.matmul:
        return leader._owner.matmul(*inputs, **place)
    if ufunc in _COMPARISONS and any(getattr(x, "quantized", False) for x in inputs):
        raise UnsupportedError
    call = Translation.of(ufunc, inputs)
    if not call.is_one_step(out):
        return evaluate(lambda steps: call.record(steps, out), (inputs, out), keep=out is None)
    dtype = call.dtype if out is None else None
    return leader._owner.apply(call.function, *call.arguments, out_dtype=dtype, **place)


@contextlib.contextmanager
def _unless_unsupported() -> Iterator[None]:
    """Leaves the block if the server cannot do it, which an older one cannot more often."""
    try:
        yield
    except UnsupportedError:
        pass
    except Error as error:
        if error.code != grpc.StatusCode.UNIMPLEMENTED:
            raise


def _in_numpy(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    settings: dict[str, Any],
    replace: Callable[[Any], Any],
) -> Any:
    """NumPy gets read-only arrays, so that a write is refused rather than lost."""
    copies = {name: _replaced(value, replace) for name, value in settings.items()}
    try:
        run = np.empty(0).__array_function__  # This does not dispatch again.
        return _writable(run(function, (), _replaced(arguments, replace), copies))
    except ValueError as error:
        if "read-only" not in str(error) and "not acceptable" not in str(error):
            raise
        message = f"numpy.{function.__name__} cannot write to an array on the server; assign to it"
        raise TypeError(message) from error


def _read_only(array: Any) -> Any:
    values = np.asarray(array).view()
    values.flags.writeable = False
    return values


def _writable(result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(map(_writable, result))
    return (
        result.copy() if isinstance(result, np.ndarray) and not result.flags.writeable else result
    )


def _stand_in(array: Any) -> Any:
    dtype = _dtypes.F32 if array.quantized else array.dtype
    return np.broadcast_to(np.zeros((), dtype), tuple(map(array._known, array.shape)))


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple) and list(_arrays_in(value)):
        return (list if isinstance(value, list) else tuple)(_replaced(x, replace) for x in value)
    return replace(value) if is_remote(value) else value


def _arrays_in(value: object) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for entry in value:
            yield from _arrays_in(entry)
    elif is_remote(array := unwrapped(value)):
        yield array


def _leader(operands: object) -> Any:
    """The first `Value`, or else the first `RemoteArray`."""
    leader = min(_arrays_in(operands), key=lambda array: array._resident, default=None)
    if leader is None:  # It is in some other container, or is a ufunc's `where`.
        raise UnsupportedError
    return leader
