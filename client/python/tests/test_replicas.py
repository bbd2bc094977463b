import contextlib
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from servers import Forwarder, Server, addresses, advertising_server, eventually, replicas

SMALL_MESSAGES = "--max_message_bytes=65536"  # Arrays over 16 KiB are then large.


@pytest.fixture(scope="module")
def three():
    with replicas(3, SMALL_MESSAGES) as servers:
        yield servers


@contextlib.contextmanager
def load(*calls):
    """Repeats each call on a thread of its own, and raises what any of them raised."""
    stop = threading.Event()

    def repeat(call):
        while not stop.is_set():
            call()

    with ThreadPoolExecutor(len(calls)) as pool:
        threads = [pool.submit(repeat, call) for call in calls]
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.result()


def checked_products(gpu, a, b, remote_b=None):
    """One blocking and one asynchronous."""
    right, expected = b if remote_b is None else remote_b, a @ b

    def several_futures():
        for future in [gpu.futures.matmul(a, right) for _ in range(4)]:
            assert_array_equal(future.result(), expected)

    return lambda: assert_array_equal(gpu.matmul(a, right), expected), several_futures


def write_safetensors(path, name, array):
    entry = {"dtype": "F32", "shape": array.shape, "data_offsets": [0, array.nbytes]}
    header = json.dumps({name: entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + array.tobytes())


def test_inline_calls_are_spread_evenly_and_no_chunk_strays(three, ints):
    before = [server.served("Gemm") for server in three]
    strays = sum(server.metric("gemmd_requests_total", code="NOT_FOUND") for server in three)
    with gemmd.connect(addresses(three)) as gpu:
        assert [one.address for one in gpu.replicas()] == sorted(addresses(three))
        for a in [ints(4, 4)] * 6 + [ints(150, 150)] * 3:
            assert_array_equal(gpu.matmul(a, a), a @ a)
    assert [server.served("Gemm") - old for server, old in zip(three, before, strict=True)] == [
        3
    ] * 3
    assert sum(one.metric("gemmd_requests_total", code="NOT_FOUND") for one in three) == strays


def test_a_clients_arrays_share_a_replica_that_other_clients_find(three, ints):
    a, large = ints(150, 4), ints(150, 150)
    with gemmd.connect(addresses(three)) as gpu, gemmd.connect(addresses(three)) as other:
        arrays = [gpu.put(a), gpu.zeros(a.shape, a.dtype), gpu.add(a, a, keep=True)]
        for client in (gpu, other, gpu.with_options(timeout=60)):
            program = client.program()
            total = program.matmul(large, program.add(arrays[0], arrays[1])) + arrays[2]
            assert_array_equal(program.run(total), large @ a + 2 * a)
            assert_array_equal(program.submit(total).result(), large @ a + 2 * a)


def test_a_program_keeps_the_large_operands_that_it_was_recorded_with(three, ints):
    a = ints(150, 150)
    expected = a @ a
    with gemmd.connect(addresses(three)) as gpu:
        program = gpu.program()
        square = program.matmul(a, a)
        a[...] = 0
        for _ in three:
            assert_array_equal(program.run(square), expected)


def test_a_published_name_has_one_value_wherever_it_is_published(three):
    with gemmd.connect(addresses(three)) as gpu, gemmd.connect(addresses(three)) as reader:
        for value, replica in enumerate(gpu.replicas()):
            array = replica.put([[float(value)]])
            gpu.publish({"moving": array})
            weights = reader.get("moving")
            assert [reader.matmul([1.0], weights) for _ in three] == [value] * 3
            assert reader.futures.matmul([1.0], weights).result() == value
            assert [one.id for one in reader.buffers("moving")] == [array.id]
        reader.delete("moving")
        with pytest.raises(gemmd.NotFoundError, match="moving"):
            gpu.get("moving")


def test_new_arrays_join_the_first_name_that_a_client_uses(three):
    with gemmd.connect(addresses(three)) as owner:
        for index, replica in enumerate(owner.replicas()):
            replica.put([[2.0]], name=f"joined/{index}")
            with gemmd.connect(addresses(three)) as gpu:
                weights = gpu.get(f"joined/{index}")
                assert float(gpu.put([[3.0]]) @ weights) == 6


def test_a_dns_name_stands_for_its_addresses_as_they_change(monkeypatch):
    hosts = ["127.0.0.1"]
    resolve = socket.getaddrinfo

    def resolve_test_name(host, *arguments, **options):
        names = hosts if host == "replicas.test" else [host]
        return [found for name in names for found in resolve(name, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_test_name)
    monkeypatch.setattr(gemmd._transport.fleet, "_SURVEY_PAUSES", (0.05, 0.05))
    with Server() as first:
        port = first.address.rpartition(":")[2]
        with (
            Server(listen=f"127.0.0.2:{port}") as second,
            gemmd.connect(f"replicas.test:{port}") as gpu,
        ):
            array = gpu.put([2.0])
            hosts.append("127.0.0.2")
            eventually(lambda: gpu.matmul([1.0], [1.0]) and second.served("Gemm"))
            eventually(
                lambda: array.id.startswith(gpu.info().instance_id)
            )  # The other's turn next.
            assert float(gpu.put([3.0]) @ array) == 6

            hosts.remove("127.0.0.1")
            eventually(lambda: len({gpu.info().instance_id for _ in range(4)}) == 1)
            before = second.served("Gemm")
            assert gpu.matmul([1.0], [1.0]) == 1
            assert gpu.matmul(array, array) == 4  # An unlisted replica still serves its arrays.
            assert second.served("Gemm") == before + 1


def test_replicas_that_are_closed_or_silent_at_the_start_are_passed_over(server):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        bad = [f"127.0.0.1:{port.getsockname()[1]}" for port in (closed, silent)]
        with gemmd.connect([*bad, server.address]) as gpu:
            assert [gpu.matmul([2.0], [3.0]) for _ in range(3)] == [6] * 3
        with pytest.raises(gemmd.UnavailableError, match=f"{bad[0]}.*{bad[1]}"):
            gemmd.connect(" , ".join(bad), connect_timeout=0.3)
    with pytest.raises(ValueError, match="empty entry"):
        gemmd.connect(server.address + ",")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_a_rolling_restart_fails_no_call_but_loses_arrays(tmp_path, ints, how):
    w, small, large = ints(100, 100), ints(2, 100), ints(200, 100)
    write_safetensors(tmp_path / "model.safetensors", "w", w)
    with (
        replicas(3, SMALL_MESSAGES, f"--preload={tmp_path}") as servers,
        gemmd.connect(addresses(servers)) as gpu,
    ):
        array, preloaded = gpu.put(small), gpu.get("w")
        with load(
            *checked_products(gpu, small, small.T),
            *checked_products(gpu, large, w),
            *checked_products(gpu, small, w, preloaded),
            *checked_products(gpu, large, w, preloaded),
            lambda: assert_array_equal(preloaded.numpy(), w),
        ):
            for server in servers:
                eventually(lambda server=server: server.served("ExecuteStream") > 20)
                server.restart(how)
                eventually(lambda server=server: server.served("ReadBuffer") > 20)
        with pytest.raises(gemmd.NotFoundError, match="before a restart"):
            array.numpy()
        assert_array_equal(gpu.put(small) @ preloaded, small @ w)
        assert [one.name for one in gpu.buffers("w")] == ["w"]


def test_an_array_on_a_dead_replica_names_it_and_new_ones_go_elsewhere():
    with replicas(2) as servers, gemmd.connect(addresses(servers)) as gpu:
        array = gpu.put([2.0])
        (home,) = (server for server in servers if server.metric("gemmd_buffers"))
        home.kill()
        with pytest.raises(gemmd.UnavailableError, match=home.address):
            array.numpy()
        assert gpu.put([3.0]).numpy() == 3


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "future"])
def test_a_call_that_servers_die_under_is_tried_on_one_other(blocking):
    with (
        replicas(3, "--max_batch_delay=20s") as servers,
        gemmd.connect(addresses(servers)) as gpu,
        ThreadPoolExecutor(1) as pool,
    ):
        operands = ([1.0], [1.0])
        call = pool.submit(gpu.matmul, *operands) if blocking else gpu.futures.matmul(*operands)
        alive = list(servers)

        def holders():
            return [server for server in alive if server.metric("gemmd_queued_requests")]

        for _ in range(2):
            eventually(holders)
            (holder,) = holders()
            holder.kill()
            alive.remove(holder)
        assert isinstance(call.exception(timeout=10), gemmd.UnavailableError)
        assert not holders()


def test_behind_a_balancer_a_late_replica_gets_its_share(ints):
    flags = (SMALL_MESSAGES, "--max_connection_age=1s")
    small, large = ints(4, 4), ints(100, 100)
    with (
        advertising_server(*flags) as first,
        advertising_server(*flags) as second,
        Forwarder(first.address) as balancer,
        gemmd.connect(balancer.address) as gpu,
    ):
        array = gpu.put(small)
        with load(
            *checked_products(gpu, small, small),
            *checked_products(gpu, large, large),
            *checked_products(gpu, small, small, array),
        ):
            balancer.targets = [second.address]
            for rpc in ("Gemm", "ExecuteStream", "WriteBuffer"):
                eventually(lambda rpc=rpc: second.served(rpc))
        with gemmd.connect(second.address) as wrong, pytest.raises(gemmd.NotFoundError) as caught:
            wrong.matmul(array, array)
        assert caught.value.reason == "WRONG_INSTANCE"


def test_a_direct_address_that_cannot_be_reached_is_done_without(ints):
    a = ints(100, 100)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flag = f"--advertise_address=127.0.0.1:{closed.getsockname()[1]}"
        with Server(flag, SMALL_MESSAGES) as server, gemmd.connect(server.address) as gpu:
            assert_array_equal(gpu.put(a) @ a, a @ a)


def test_futures_keep_their_order_when_their_stream_expires():
    flags = ("--max_connection_age=1s", "--max_batch_delay=1ms", "--stream_window_bytes=8192")
    with Server(*flags) as server, gemmd.connect(server.address) as gpu:
        state, expected, futures = gpu.zeros((1, 1), np.int64), 0, []
        for step in range(1500):  # Each waits for the last, so they outlast several streams.
            futures.append(gpu.futures.gemm([[step]], [[1]], state, beta=3, out=state))
            expected = (3 * expected + step) % 2**64
        assert [future.exception() for future in futures] == [None] * len(futures)
        assert state.numpy().view(np.uint64) == expected
