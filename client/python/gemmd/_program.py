"""Steps that are recorded first, and then run as one call."""

import operator
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from numpy.typing import DTypeLike

from gemmd import _dtypes
from gemmd._calls.call import arranged
from gemmd._calls.prepared import Prepared
from gemmd._calls.recording import Recording
from gemmd._calls.run import Run
from gemmd._graph.operands import Operand
from gemmd._graph.remote_array import Owner
from gemmd._graph.value import Value
from gemmd._graph.view import View
from gemmd._ops.operations import Operations
from gemmd._transport.session import Session


class Program(Operations[Value]):
    """Steps that run as one call, with the results between them staying on the server.

    It has the client's operations, but they only record a step and return a `Value`. It can run
    any number of times, and is used by one thread at a time.

    Example:
        program = gpu.program()
        scores, indices = program.top_k(program.matmul(queries, table.T), 5)
        scores, indices = program.run(scores, indices)
    """

    def __init__(self, session: Session, client: Owner) -> None:
        self._client = client
        self._recording = Recording(session, self, deferred=True)

    def run(self, *values: Value) -> Any:
        """Runs every step, and returns None, the one value asked for, or a tuple of them.

        Each is what the client's own operation returns: a NumPy array, a `RemoteArray` if its step
        has `keep`, or its step's `out`.
        """
        return arranged(Run(self._client, self._recording, values).wait())

    def submit(self, *values: Value) -> Future[Any]:
        """Starts `run`, in order with the client's other futures."""
        return Run(self._client, self._recording, values).start(arranged)

    def input(self, shape: int | Sequence[int | None], dtype: DTypeLike) -> Value:
        """A value that each call of the prepared program brings. See `prepare`.

        Args:
            shape: The number of rows, or the length of a vector, may be None. Each call then has
                as many as it likes, and the values that depend on it have None in their shapes.
            dtype: The type of the elements.
        """
        return self._recording.add_input(View.of_input(_dtypes.native(dtype), shape))

    def prepare(self, *values: Value) -> "PreparedProgram":
        """Has the server check and keep the steps so far, so that a call sends only its inputs.

        The result takes an argument for each `input`, in order, and returns `values` as `run` does.
        """
        recording = self._recording
        prepared = Prepared(recording, values)
        prepared.check(recording.session)
        return PreparedProgram(recording.session, self._client, prepared, list(recording.operands))

    def _begin(self) -> Recording:
        return self._recording

    def _end(self, recorder: Recording, values: list[Value]) -> list[Value]:
        return values


class PreparedProgram:
    """A program that is called like a function, made by `Program.prepare`. Thread-safe.

    It keeps the arrays that its steps use alive. If a server has dropped the program or never had
    it, the client prepares it again.

    Example:
        program = gpu.program()
        queries = program.input((None, 768), np.float32)
        search = program.prepare(*program.top_k(queries @ table.T, 5))
        scores, indices = search(q)
    """

    def __init__(
        self, session: Session, client: Owner, prepared: Prepared, operands: list[object]
    ) -> None:
        self._session = session
        self._client = client
        self._prepared = prepared
        self._operands = operands

    def __call__(self, *inputs: Operand, repeat: int = 1) -> Any:
        """Runs the program, and returns None, its one value, or a tuple of them.

        Args:
            inputs: An array or a `RemoteArray` for each input, of just its type and shape. Python's
                lists and numbers are converted.
            repeat: How many times the steps run in a row, within one call. Each round sees the
                arrays on the server as the last one left them. The results are those of the last.
        """
        _check_repeat(repeat)
        return self._prepared.wait(self._session, self._client, inputs, repeat)

    def submit(self, *inputs: Operand, repeat: int = 1) -> Future[Any]:
        """Starts a call, in order with the client's other futures."""
        _check_repeat(repeat)
        session, client = self._session, self._client
        call = self._prepared.deferred_call(session, client, inputs, repeat, self._operands)
        return call.start(arranged)


def _check_repeat(repeat: int) -> None:
    if operator.index(repeat) < 1:
        raise ValueError(f"repeat is {repeat}; it must be at least 1")
