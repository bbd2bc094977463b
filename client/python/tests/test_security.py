import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from servers import Server, addresses, eventually, replicas

TOKENS = {"alpha": "alpha-0123456789abcdef", "ops": "ops-0123456789abcdef"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two authorities, certificates from them, and a server's file of tokens."""
    folder = tmp_path_factory.mktemp("credentials")

    def issue(name, *options):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
        naming = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run(
            [*command.split(), *naming, *options], cwd=folder, check=True, capture_output=True
        )

    issue("ca")
    issue("stranger")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue("server", *signed, "-addext", "subjectAltName=DNS:localhost")
    issue("beta", *signed)
    issue("gamma", *signed)
    (folder / "tokens").write_text("".join(f"{name} {TOKENS[name]}\n" for name in TOKENS))
    return folder


@pytest.fixture(scope="module")
def with_tokens(files):
    with replicas(2, f"--tokens_file={files}/tokens", "--operators=ops") as servers:
        yield addresses(servers)


def tls_server(files, *flags):
    return Server(f"--tls_cert={files}/server.crt", f"--tls_key={files}/server.key", *flags)


def by_name(server):
    return server.address.replace("127.0.0.1", "localhost")


def use_every_channel(gpu):
    a = np.ones((700, 700))
    assert_array_equal(gpu.matmul(a, a[0]), a @ a[0])
    assert gpu.futures.matmul([2.0], [3.0]).result() == 6


def test_tls_checks_the_name_that_the_user_gave(files):
    with tls_server(files) as server:
        with gemmd.connect(by_name(server), tls_ca=files / "ca.crt") as gpu:
            use_every_channel(gpu)
        gemmd.connect(server.address, tls_ca=files / "ca.crt", tls_server_name="localhost").close()
        for address, options in [
            (server.address, {"tls_ca": files / "ca.crt"}),
            (by_name(server), {"tls_ca": files / "stranger.crt"}),
            (by_name(server), {"tls": True}),
            (by_name(server), {}),
        ]:
            with pytest.raises(gemmd.UnavailableError, match=address):
                gemmd.connect(address, connect_timeout=0.2, **options)


def test_a_client_certificate_names_the_tenant_and_is_reloaded(files, tmp_path, monkeypatch):
    def become(tenant):
        for suffix in ("crt", "key"):
            shutil.copy(files / f"{tenant}.{suffix}", tmp_path / suffix)

    monkeypatch.setattr(gemmd._transport.fleet, "_SURVEY_PAUSES", (0.05, 0.05))
    monkeypatch.setenv("GEMMD_TLS_CA", str(files / "ca.crt"))
    with tls_server(files, f"--tls_client_ca={files}/ca.crt") as server:
        with pytest.raises(gemmd.UnavailableError):
            gemmd.connect(by_name(server), connect_timeout=0.2)
        become("beta")
        monkeypatch.setenv("GEMMD_TLS_CERT", str(tmp_path / "crt"))
        monkeypatch.setenv("GEMMD_TLS_KEY", str(tmp_path / "key"))
        with gemmd.connect(by_name(server)) as gpu:
            use_every_channel(gpu)
            assert gpu.info().tenant == "beta"
            become("gamma")
            eventually(lambda: gpu.info().tenant == "gamma")


def test_a_token_goes_with_every_call(with_tokens, monkeypatch):
    for token in (None, "unknown-0123456789abcdef"):
        with pytest.raises(gemmd.UnauthenticatedError) as caught:
            gemmd.connect(with_tokens, token=token)
        assert caught.value.reason == "BAD_CREDENTIALS"
    monkeypatch.setenv("GEMMD_TOKEN", TOKENS["alpha"])
    with gemmd.connect(with_tokens) as gpu:
        assert gpu.info().tenant == "alpha"
        use_every_channel(gpu)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_however_it_was_saved_and_again_later(
    with_tokens, tmp_path, monkeypatch, encoding
):
    monkeypatch.setattr(gemmd._transport.fleet, "_SURVEY_PAUSES", (0.05, 0.05))
    file = tmp_path / "token"
    file.write_bytes(f" {TOKENS['alpha']}\r\n\r\n".encode(encoding))
    with gemmd.connect(with_tokens[0], token_file=file) as gpu:
        assert gpu.info().tenant == "alpha"
        file.write_text(TOKENS["ops"])
        eventually(lambda: gpu.info().tenant == "ops")


def test_only_operators_see_who_holds_memory(with_tokens):
    with (
        gemmd.connect(with_tokens, token=TOKENS["alpha"]) as gpu,
        gemmd.connect(with_tokens, token=TOKENS["ops"]) as operator,
    ):
        arrays = [replica.zeros(1024) for replica in gpu.replicas()]
        (usage,) = operator.tenants().tenants
        assert (usage.name, usage.buffers, usage.resident_bytes) == ("alpha", len(arrays), 16384)
        with pytest.raises(gemmd.PermissionDeniedError):
            gpu.tenants()


def test_bad_settings_are_named_and_tokens_are_not_shown(server, files, monkeypatch):
    for options, error, cause in [
        ({"token": "two secrets"}, ValueError, "one word"),
        ({"token_file": files / "tokens"}, ValueError, "tokens must be one word"),
        ({"token": "secret", "token_file": files / "tokens"}, ValueError, "both"),
        ({"token_file": files / "missing"}, FileNotFoundError, "missing"),
        ({"tls_ca": files / "ca.key"}, ValueError, "ca.key holds no"),
        ({"tls_cert": files / "beta.crt"}, ValueError, "tls_key"),
        ({"tls_cert": files / "beta.crt", "tls_key": files / "ca.key"}, ValueError, "beta.crt"),
    ]:
        with pytest.raises(error, match=cause) as caught:
            gemmd.connect(server.address, **options)
        assert "secret" not in str(caught.value)
        assert TOKENS["alpha"] not in str(caught.value)
    monkeypatch.setenv("GEMMD_TLS", "maybe")
    with pytest.raises(ValueError, match="GEMMD_TLS"):
        gemmd.connect(server.address)


def test_overload_gives_a_future_the_hint_and_a_blocking_call_waits():
    with (
        Server("--max_queued_requests=1", "--max_batch_delay=500ms") as server,
        gemmd.connect(server.address) as gpu,
    ):
        first, refused = (gpu.futures.matmul([1.0], [1.0]) for _ in range(2))
        assert refused.exception().reason == "OVERLOADED"
        assert refused.exception().retry_delay > 0
        assert (gpu.matmul([2.0], [3.0]), first.result()) == (6, 1)
        assert server.metric("gemmd_requests_total", rpc="Gemm", code="RESOURCE_EXHAUSTED") > 0
