import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from servers import Server, eventually


def test_a_service_answers_concurrent_requests(gpu):
    async def main():
        table = await gpu.aio.put(np.eye(32, dtype=np.float32))
        program = gpu.program()
        search = program.prepare(program.top_k(program.input(32, np.float32) @ table.T, 1)[1])

        async def serve(reader, writer):
            query = np.frombuffer(await reader.readexactly(128), np.float32)
            _, best = await gpu.aio.top_k(await gpu.aio.matmul(table, query, keep=True), 1)
            writer.write(bytes([best[0], *await gpu.aio.call(search, query)]))
            writer.close()

        async def ask(row):
            reader, writer = await asyncio.open_connection(*service.sockets[0].getsockname())
            writer.write(np.eye(32, dtype=np.float32)[row].tobytes())
            answer = await reader.read()
            writer.close()
            return list(answer)

        async with await asyncio.start_server(serve, "127.0.0.1", 0) as service:
            return await asyncio.wait_for(asyncio.gather(*map(ask, range(32))), 60)

    assert asyncio.run(main()) == [[row, row] for row in range(32)]


def test_the_loop_goes_on_while_a_large_operand_is_read_and_sent(proxy, ints):
    a, sending, go_on = ints(1000, 1000), threading.Event(), threading.Event()

    class Lazy:
        def __array__(self, dtype=None, copy=None):
            assert threading.current_thread() is not threading.main_thread()
            return a

    async def main(gpu):
        task = asyncio.create_task(gpu.aio.put(Lazy()))
        assert await asyncio.to_thread(sending.wait, 20)
        assert await gpu.aio.matmul([2.0], [3.0]) == 6
        assert not task.done()
        go_on.set()
        return await gpu.aio.fetch(await task)

    proxy.before["WriteBuffer"] = lambda: (sending.set(), go_on.wait(20))
    with gemmd.connect(proxy.address) as gpu:
        assert_array_equal(asyncio.run(main(gpu)), a)


def test_cancelling_a_task_cancels_its_call():
    async def main():
        task = asyncio.create_task(gpu.aio.matmul([1.0], [1.0]))
        await asyncio.to_thread(eventually, lambda: server.metric("gemmd_queued_requests"))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with Server("--max_batch_delay=60s") as server, gemmd.connect(server.address) as gpu:
        asyncio.run(main())
        eventually(lambda: not server.metric("gemmd_queued_requests"))
        assert server.served("Gemm") == 0


def test_a_cancelled_upload_stops_and_leaves_nothing(proxy):
    sending, go_on = threading.Event(), threading.Event()

    async def main():
        task = asyncio.create_task(gpu.aio.put(np.zeros(48 << 20, np.uint8)))
        await asyncio.to_thread(sending.wait, 20)
        task.cancel()
        await asyncio.wait([task])

    proxy.before["WriteBuffer"] = lambda: (sending.set(), go_on.wait(20))
    with gemmd.connect(proxy.address) as gpu:
        asyncio.run(main())
        eventually(lambda: proxy.calls["DeleteBuffer"] == 1)
        go_on.set()
    assert proxy.calls["WriteBuffer"] <= 8


def test_errors_are_those_of_the_client(gpu):
    with pytest.raises(gemmd.NotFoundError):
        asyncio.run(gpu.aio.get("no such name"))
    assert not hasattr(gpu.aio, "program")
