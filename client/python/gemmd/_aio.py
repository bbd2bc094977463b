"""The client for asyncio."""

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from gemmd._ops.operations import Operations
from gemmd._transport.cancellation import Scope
from gemmd._transport.workers import Workers

_T = TypeVar("_T")
_Parameters = ParamSpec("_Parameters")

_MOST_CALLS = 128
_METHODS = frozenset(
    [name for name in dir(Operations) if not name.startswith("_")]
    + ["put", "zeros", "fetch", "get", "publish", "table", "delete", "buffers", "info"]
)


@functools.cache
def _workers() -> Workers:
    """Not the event loop's own executor, which long calls would take from everything else."""
    return Workers(_MOST_CALLS, "gemmd-aio")


os.register_at_fork(after_in_child=_workers.cache_clear)


class Aio:
    """The client's methods as coroutines, as in `await gpu.aio.matmul(a, b)`.

    It has every operation, and `put`, `zeros`, `fetch`, `get`, `publish`, `table`, `delete`,
    `buffers` and `info`. Each takes and gives what the client's own does. All the work happens on
    other threads, so leave the operands alone until the call has ended.

    Cancelling the task cancels the call. One that the server has already started may still write
    its destinations.
    """

    def __init__(self, client: Operations[Any]) -> None:
        self._client = client

    async def call(
        self,
        function: Callable[_Parameters, _T],
        /,
        *arguments: _Parameters.args,
        **settings: _Parameters.kwargs,
    ) -> _T:
        """Awaits a function that blocks on gemmd, such as a `PreparedProgram` or `table.add`."""
        scope = Scope()
        work = functools.partial(function, *arguments, **settings)
        try:
            return await asyncio.wrap_future(_workers().submit(functools.partial(scope.run, work)))
        except asyncio.CancelledError:
            scope.cancel()
            raise

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if name not in _METHODS:
            raise AttributeError(f"gpu.aio has no method {name!r}")
        return functools.partial(self.call, getattr(self._client, name))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_METHODS]
