"""What goes on around a long-lived client: frozen servers, new tokens and weights, and proxies."""

import functools
import socket
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from gemmd._transport import endpoint, fleet
from gemmd._transport.addresses import Target
from gemmd._transport.proxies import proxy_for
from servers import Server, addresses, eventually, replicas

OLD_TOKEN, NEW_TOKEN = "old-0123456789abcdef", "new-0123456789abcdef"


def test_calls_on_a_frozen_replica_move_once_its_pings_go_unanswered(monkeypatch):
    monkeypatch.setattr(endpoint, "_KEEPALIVE_MS", (1000, 500))
    with replicas(2) as servers, gemmd.connect(addresses(servers)) as gpu, servers[0].frozen():
        start = time.monotonic()
        futures = [gpu.futures.matmul([2.0], [3.0]) for _ in servers]
        assert [gpu.matmul([2.0], [3.0]) for _ in servers] == [6, 6]
        assert [future.result(15) for future in futures] == [6, 6]
        assert time.monotonic() - start < 15


def test_a_timeout_holds_on_a_frozen_server():
    with Server() as server, gemmd.connect(server.address, timeout=0.3) as gpu:
        out = np.zeros(1)
        gpu.with_options(timeout=None).futures.add(1, 1).result()
        with server.frozen():
            futures = [gpu.futures.add([1.0], 1, out=out), gpu.futures.add([1.0], 1, keep=True)]
            for future in futures:
                assert isinstance(future.exception(5), gemmd.DeadlineExceededError)
        # The server now runs them, but their results come too late to be used or kept.
        assert gpu.with_options(timeout=None).futures.add(1, 1).result() == 2
        eventually(lambda: server.served("DeleteBuffer") == 1)
        assert out == 0


def test_closing_does_not_wait_for_futures_that_have_timed_out():
    with Server() as server, gemmd.connect(server.address, timeout=0.2) as gpu, server.frozen():
        start = time.monotonic()
        gpu.futures.add(1, 1)
        gpu.close()
        assert time.monotonic() - start < 5


def test_a_name_is_found_within_the_timeout_past_a_frozen_replica():
    with replicas(2) as servers:
        first, second = sorted(servers, key=lambda server: server.address)
        with gemmd.connect(second.address) as publisher:
            publisher.put([1.0], name="w")
        with gemmd.connect(addresses(servers), timeout=2) as gpu, first.frozen():
            start = time.monotonic()
            assert gpu.get("w").shape == (1, 1)
            assert time.monotonic() - start < 4


@pytest.mark.parametrize("noticed", [True, False], ids=["by the survey", "by the refusal"])
def test_no_call_fails_while_the_token_is_replaced(tmp_path, monkeypatch, noticed):
    def write(file, text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(file)

    def refuses_the_old_token():
        try:
            gemmd.connect(server.address, token=OLD_TOKEN).close()
        except gemmd.UnauthenticatedError:
            return True
        return False

    if noticed:
        monkeypatch.setattr(fleet, "_SURVEY_PAUSES", (0.05, 0.05))
    else:
        monkeypatch.setattr(gemmd._transport.credentials.Credentials, "reload", lambda _: False)
    accepted, own = tmp_path / "tokens", tmp_path / "token"
    write(accepted, f"team {OLD_TOKEN}\nteam {NEW_TOKEN}\n")
    write(own, OLD_TOKEN)
    with (
        # The delay keeps some futures in flight at all times.
        Server(f"--tokens_file={accepted}", "--max_batch_delay=15ms") as server,
        gemmd.connect(server.address, token_file=own) as gpu,
    ):
        state, futures = gpu.zeros((1, 1), np.int64), []

        def count_until(condition):
            add_one = functools.partial(gpu.futures.gemm, [[1]], [[1]], state, out=state)
            eventually(lambda: futures.append(add_one()) or condition())

        count_until(lambda: futures[-1].result() is state)
        write(own, NEW_TOKEN)
        write(accepted, f"team {NEW_TOKEN}\n")
        count_until(refuses_the_old_token)
        end = time.monotonic() + 1.2  # The server looks at its streams once a second.
        count_until(lambda: time.monotonic() > end)
        assert [future.exception() for future in futures] == [None] * len(futures)
        assert state.numpy() == len(futures)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_read_gets_one_version_of_a_name_that_is_published_meanwhile(gpu, proxy, quantized):
    def publish(value):
        array = np.full((1024, 4096), value, np.float32)
        gpu.put(gpu.quantize(array, "per_line") if quantized else array, name="replaced")

    once = threading.Lock()
    publish(1)
    proxy.before["ReadBuffer"] = lambda: once.acquire(blocking=False) and publish(2)
    with gemmd.connect(proxy.address) as reader:
        fetched = reader.fetch(reader.get("replaced"))
    assert (np.asarray(gpu.dequantize(fetched) if quantized else fetched) == 2).all()
    gpu.delete("replaced")


def test_a_name_whose_shape_has_changed_says_to_get_it_again(gpu, ints):
    table, query = gpu.put(ints(5, 4), name="grown"), ints(4)
    program = gpu.program()
    scores = program.matmul(table, query)
    search = program.prepare(scores)
    larger = ints(6, 4)
    gpu.put(larger, name="grown")
    for use in (
        lambda: gpu.matmul(query, table.T),
        lambda: gpu.futures.matmul(table[:2], query).result(),
        lambda: program.run(scores),
        search,
        table.numpy,
    ):
        with pytest.raises(ValueError, match=r"'grown' is now float32 of shape \(6, 4\); get it"):
            use()
    assert_array_equal(gpu.matmul(gpu.get("grown"), query), larger @ query)
    gpu.delete("grown")


@pytest.fixture
def closed_proxy(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for name in ("grpc_proxy", "no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://user:secret@{address}")
        yield address


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1"])
def test_loopback_is_reached_without_the_proxy(server, closed_proxy, host):
    with gemmd.connect(server.address.replace("127.0.0.1", host)) as gpu:
        assert gpu.matmul([2.0], [3.0]) == 6


def test_an_error_through_a_proxy_names_it_but_not_its_password(closed_proxy):
    with pytest.raises(gemmd.UnavailableError, match=f"through the proxy {closed_proxy}") as caught:
        gemmd.connect("dns:///gemmd.test:50051", connect_timeout=0.2)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("address", "exceptions", "direct"),
    [
        ("[::1]:1", "", True),
        ("unix:socket", "", True),
        ("unix:1", "", True),
        ("192.0.2.7:1", "", False),
        ("192.0.2.7:1", "other.test, 192.0.2.0/24", True),
        ("dns:///gpu.cluster.test:1", ".cluster.test", True),
        ("dns:///gpu.mycluster.test:1", "cluster.test", False),
    ],
)
def test_no_proxy_is_heeded(closed_proxy, monkeypatch, address, exceptions, direct):
    monkeypatch.setenv("no_proxy", exceptions)
    assert (not proxy_for(Target(address))) == direct


@pytest.mark.parametrize("form", ["http://{}", "https://{}/", "grpc://{}", "{}/v1"])
def test_a_url_is_refused_with_the_form_of_an_address(server, form):
    with pytest.raises(ValueError, match="HOST:PORT"):
        gemmd.connect(form.format(server.address))
