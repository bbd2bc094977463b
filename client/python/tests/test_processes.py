"""The client from the start of a process to its end, and on its way into another."""

import multiprocessing
import operator
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from servers import Server, addresses, eventually, replicas

TOKENS = {"alpha": "alpha-0123456789abcdef", "beta": "beta-0123456789abcdef"}


def test_a_forked_child_connects_or_is_told_to_spawn(run_python):
    script = """if True:
        import os, signal, gemmd
        gpu = gemmd.connect()
        if os.fork() == 0:
            signal.alarm(20)
            try:
                print(gemmd.connect(connect_timeout=60).matmul([2], [3]))
            except RuntimeError as error:
                print("spawn" in str(error))
        else:
            print(os.wait()[1])
    """
    assert run_python("-W", "ignore", "-c", script).split() in (["6", "0"], ["True", "0"])


def test_transfers_go_on_after_the_main_thread_has_ended(run_python):
    script = """if True:
        import atexit, threading, gemmd, numpy
        def transfer():
            ones = numpy.ones(1 << 19)
            print(gpu.put(ones).numpy().sum(), gpu.futures.add(ones, 1).result().sum())
        atexit.register(transfer)
        gpu = gemmd.connect()
        threading.Thread(target=lambda: (threading.main_thread().join(), transfer())).start()
    """
    assert run_python("-c", script).split() == ["524288.0", "1048576.0"] * 2


@pytest.mark.parametrize("opening", ["with gpu:", "if True:"], ids=["with", "at exit"])
def test_ctrl_c_does_not_wait_for_futures(opening):
    script = f"""if True:
        import signal, sys, gemmd
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gpu = gemmd.connect(sys.argv[1])
        {opening}
            futures = [gpu.futures.matmul([1.0], [1.0]) for _ in range(100)]
            signal.raise_signal(signal.SIGINT)
    """
    with Server("--max_batch_delay=60s") as server:
        command = [sys.executable, "-c", script, server.address]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert ended.returncode == -signal.SIGINT
    assert ended.stderr.count("Traceback") == 1


def test_closing_deletes_many_arrays_in_one_call(proxy, gpu):
    with gemmd.connect(proxy.address) as owner:
        arrays = [owner.zeros(1) for _ in range(200)]
        proxy.calls.clear()
    assert proxy.calls == {"DeleteBuffers": 1}
    assert not {one.id for one in arrays} & {one.id for one in gpu.buffers()}


def test_the_temporaries_that_pile_up_during_a_deletion_go_together(proxy):
    deleting, go_on = threading.Event(), threading.Event()
    proxy.before["DeleteBuffer"] = lambda: (deleting.set(), go_on.wait(4))
    with gemmd.connect(proxy.address) as owner:
        x = owner.zeros(1) + 1
        assert deleting.wait(20)
        for _ in range(20):
            x = x + 1
        go_on.set()
        eventually(lambda: proxy.calls["DeleteBuffers"])
        assert (proxy.calls["DeleteBuffer"], proxy.calls["DeleteBuffers"]) == (1, 1)


def test_an_older_server_gets_its_deletions_in_one_round_trip(proxy):
    together = threading.Barrier(8)
    proxy.unimplemented = {"DeleteBuffers"}
    with gemmd.connect(proxy.address) as gpu:
        _arrays = [gpu.zeros(1) for _ in range(together.parties)]
        proxy.before["DeleteBuffer"] = lambda: together.wait(3)
    assert (proxy.calls["DeleteBuffer"], together.broken) == (8, False)


def test_a_named_array_goes_to_another_process(gpu, ints):
    w, x = ints(5, 4), ints(2, 4)
    weights = gpu.put(w, name="pickled")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_array_equal(pool.submit(gpu.matmul, x, weights[1:].T).result(60), x @ w[1:].T)
        assert pool.submit(operator.attrgetter("address"), gpu).result(60) == gpu.address
    gpu.delete(weights)
    with pytest.raises(TypeError, match="publish it"):
        pickle.dumps(gpu.zeros(1))


def test_a_pickle_keeps_the_replica_and_the_options():
    with replicas(2, "--max_batch_delay=5s") as servers, gemmd.connect(addresses(servers)) as gpu:
        for replica in gpu.replicas():
            with pickle.loads(pickle.dumps(replica.with_options(timeout=0.3))) as twin:
                assert {twin.info().instance_id for _ in servers} == {replica.info().instance_id}
                with pytest.raises(gemmd.DeadlineExceededError):
                    twin.matmul([1.0], [1.0])


def test_a_pickle_holds_no_token_and_does_not_change_its_tenant(tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("".join(f"{name} {TOKENS[name]}\n" for name in TOKENS))
    (tmp_path / "token").write_text(TOKENS["alpha"])
    with (
        Server(f"--tokens_file={tmp_path}/tokens") as server,
        gemmd.connect(server.address, token=TOKENS["alpha"]) as gpu,
        gemmd.connect(server.address, token_file=tmp_path / "token") as by_file,
    ):
        pickles = [pickle.dumps(one) for one in (gpu.put(np.eye(2), name="w"), by_file.get("w"))]
        assert TOKENS["alpha"].encode() not in b"".join(pickles)
        without_token, with_file = map(pickle.loads, pickles)
        assert_array_equal(with_file, np.eye(2))
        monkeypatch.setenv("GEMMD_TOKEN", TOKENS["beta"])
        with pytest.raises(gemmd.UnauthenticatedError, match=r"was tenant 'alpha'.*is 'beta'"):
            without_token.numpy()
        monkeypatch.setenv("GEMMD_TOKEN", TOKENS["alpha"])
        assert_array_equal(without_token, np.eye(2))
