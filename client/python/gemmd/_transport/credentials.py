"""How a client proves who it is, and checks who the server is."""

import codecs
import contextlib
import os
import re
import ssl
from pathlib import Path
from typing import TypeAlias

import grpc

File: TypeAlias = str | os.PathLike[str]
Metadata: TypeAlias = tuple[tuple[str, str]] | None

_SWITCH = {"1": True, "true": True, "0": False, "false": False}
_TOKEN = re.compile(r"[!-~]+")


class Credentials:
    """The arguments are those of `connect`. Thread-safe.

    Attributes:
        channel: None without TLS.
        metadata: What every call carries.
        server_name: What certificates must name instead of the address's host, or "".
    """

    def __init__(
        self,
        *,
        token: str | None,
        token_file: File | None,
        tls: bool | None,
        tls_ca: File | None,
        tls_cert: File | None,
        tls_key: File | None,
        tls_server_name: str | None,
    ) -> None:
        if not (token or token_file):
            token, token_file = os.getenv("GEMMD_TOKEN"), os.getenv("GEMMD_TOKEN_FILE")
        if token and token_file:
            raise ValueError("both a token and a token file are set; give one")
        if tls is None:
            tls = bool(tls_ca or tls_cert or tls_key or tls_server_name) or _tls_of_environment()
        ca = tls_ca or os.getenv("GEMMD_TLS_CA")
        cert = tls_cert or os.getenv("GEMMD_TLS_CERT")
        key = tls_key or os.getenv("GEMMD_TLS_KEY")
        if tls and bool(cert) != bool(key):
            raise ValueError("a client certificate needs both tls_cert and tls_key")

        self._token_file = _absolute(token_file)
        self._pem_files = (_absolute(ca), _absolute(key), _absolute(cert)) if tls else None
        self._pems: list[bytes | None] = []
        self.channel: grpc.ChannelCredentials | None = None
        self.metadata = _bearer(token, "the token") if token else None
        self.server_name = (
            (tls_server_name or os.getenv("GEMMD_TLS_SERVER_NAME", "")) if tls else ""
        )
        self._read_token()
        self._read_pems()

    @property
    def has_files(self) -> bool:
        return any((self._token_file, *(self._pem_files or ())))

    def reload(self) -> bool:
        """Returns whether `channel` has changed. Half-replaced files are left for later."""
        before = self.channel
        for read in (self._read_token, self._read_pems):
            with contextlib.suppress(OSError, ValueError):
                read()
        return self.channel is not before

    def has_token_after(self, refused: Metadata) -> bool:
        """Whether the file now holds another token than the one that a server has refused."""
        with contextlib.suppress(OSError, ValueError):
            self._read_token()
        return self.metadata != refused

    def _read_token(self) -> None:
        if self._token_file:
            data = self._token_file.read_bytes()
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = data.decode("utf-16" if wide else "utf-8-sig", "replace")
            self.metadata = _bearer(text, f"the token in {self._token_file}")

    def _read_pems(self) -> None:
        if self._pem_files is None:
            return
        pems = [file.read_bytes() if file else None for file in self._pem_files]
        if pems != self._pems:
            _check_pems(*self._pem_files)
            self._pems = pems
            self.channel = grpc.ssl_channel_credentials(*pems)


def _tls_of_environment() -> bool:
    switch = os.getenv("GEMMD_TLS")
    if not switch:
        return any(os.getenv(f"GEMMD_TLS_{name}") for name in ("CA", "CERT", "KEY", "SERVER_NAME"))
    if switch.lower() not in _SWITCH:
        raise ValueError(f"GEMMD_TLS is {switch!r}; it must be 1, true, 0 or false")
    return _SWITCH[switch.lower()]


def _absolute(file: File | None) -> Path | None:
    return Path(file).absolute() if file else None


def _bearer(text: str, what: str) -> tuple[tuple[str, str]]:
    token = text.strip()
    if not _TOKEN.fullmatch(token):
        raise ValueError(f"{what} must be one word of printable ASCII")
    return (("authorization", f"Bearer {token}"),)


def _check_pems(ca: Path | None, key: Path | None, cert: Path | None) -> None:
    """Names a bad file, where gRPC would only fail to connect."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca:
            context.load_verify_locations(ca)
    except ssl.SSLError:
        raise ValueError(f"{ca} holds no PEM certificate") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key"
        ) from None
