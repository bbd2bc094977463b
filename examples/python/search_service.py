"""An asyncio search service on loopback, whose table in $GEMMD_SERVER changes while it serves.

A request is one line of JSON, and so is its answer. Any number of such services, in any number of
processes, could share the table.
"""

import asyncio
import contextlib
import functools
import json
import uuid
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gemmd

WIDTH = 32
HITS = 5
BATCHES = 12
BATCH_ROWS = 40
READERS = 8


async def answer(gpu: gemmd.Client, table: gemmd.Table, request: dict[str, Any]) -> Any:
    """Does what one request asks. No call blocks the event loop."""
    match request:
        case {"add": rows}:
            return (await gpu.aio.call(table.add, rows)).tolist()
        case {"remove": ids}:
            return await gpu.aio.call(table.remove, ids)
        case {"search": query}:
            distances, ids = await gpu.aio.search(table, query, HITS, "l2")
            return {"ids": ids[ids >= 0].tolist(), "distances": distances[ids >= 0].tolist()}
    raise ValueError("a request has one of the keys add, remove and search")


async def serve(
    gpu: gemmd.Client,
    table: gemmd.Table,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Answers the requests of one connection."""
    with contextlib.closing(writer):
        async for line in reader:
            try:
                reply = {"result": await answer(gpu, table, json.loads(line))}
            except (gemmd.Error, ValueError, TypeError, IndexError) as error:
                reply = {"error": str(error)}
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()


async def ask(port: int, **request: Any) -> Any:
    """Sends one request to the service."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(json.dumps(request).encode() + b"\n")
        reply = json.loads(await reader.readline())
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["result"]


class Trial:
    """One user who changes the table, and others who search it and check what they get.

    Attributes:
        states: Which rows are present after each change that has been sent.
        done: How many of those changes have been answered.
    """

    def __init__(self, port: int) -> None:
        self.port = port
        self.generator = np.random.default_rng(0)
        self.rows = self.generator.standard_normal((BATCHES * BATCH_ROWS, WIDTH), np.float32)
        self.states = [np.zeros(len(self.rows), bool)]
        self.done = 0

    async def write(self) -> None:
        """Adds a batch and removes every third row of it, again and again."""
        for ids in np.arange(len(self.rows)).reshape(BATCHES, BATCH_ROWS):
            await self.change(ids, True, add=self.rows[ids].tolist())
            await self.change(ids[::3], False, remove=ids[::3].tolist())

    async def change(self, ids: NDArray[Any], present: bool, **request: Any) -> None:
        """Notes the state that a request leads to, and sends it."""
        self.states.append(self.states[-1].copy())
        self.states[-1][ids] = present
        await ask(self.port, **request)
        self.done += 1

    async def read(self) -> int:
        """Searches until after the last change, and returns how often."""
        searches = earliest = 0
        while earliest < 2 * BATCHES:
            query, earliest = self.generator.standard_normal(WIDTH), self.done
            hits = await ask(self.port, search=query.tolist())
            # The answer must be right for the table as it was at some instant of the request.
            distances = np.linalg.norm(self.rows - query, axis=1)
            order = np.argsort(distances)
            possible = [order[state[order]][:HITS].tolist() for state in self.states[earliest:]]
            if hits["ids"] not in possible:
                raise AssertionError(f"the service found {hits['ids']}, not one of {possible}")
            np.testing.assert_allclose(hits["distances"], distances[hits["ids"]], rtol=1e-6)
            searches += 1
        return searches


async def run(gpu: gemmd.Client) -> None:
    """Starts the service on an empty table, and tries it."""
    table = await gpu.aio.table(f"examples/{uuid.uuid4()}", WIDTH, capacity=64)
    try:
        handler = functools.partial(serve, gpu, table)
        async with await asyncio.start_server(handler, "127.0.0.1", 0) as service:
            trial = Trial(service.sockets[0].getsockname()[1])
            writing = asyncio.create_task(trial.write())
            reading = asyncio.gather(*(trial.read() for _ in range(READERS)))
            _, searches = await asyncio.gather(writing, reading)
        rows = await gpu.aio.call(len, table)
    finally:
        await gpu.aio.delete(table)
    print(f"{sum(searches)} searches of a table that grew to {rows} rows agree with NumPy.")


if __name__ == "__main__":
    with gemmd.connect() as client:
        asyncio.run(run(client))
