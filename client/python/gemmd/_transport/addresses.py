"""From the address that a user gives to the addresses of its replicas."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

_HOST_AND_PORT = re.compile(r"(?!unix:)([^:/\[\]]+):([0-9]{1,5})")
_URL = re.compile(r"(?!(?:dns|ipv4|ipv6|unix|unix-abstract|vsock|xds):)([A-Za-z][\w+.-]*)://.*")
_WITH_PATH = re.compile(r"(?!unix|dns:)[^/]+:[0-9]+/.*")


class Target(NamedTuple):
    """What to dial.

    Attributes:
        address: As gRPC takes it.
        authority: The "host:port" that the user gave, if `address` was derived from it.
    """

    address: str
    authority: str = ""


class Addresses:
    """A list of addresses, of which a DNS name stands for all that it resolves to."""

    def __init__(self, address: str | Sequence[str]) -> None:
        self.text = address if isinstance(address, str) else ",".join(address)
        entries = [entry.strip() for entry in self.text.split(",")]
        if not all(entries):
            raise ValueError(f"the list of addresses {self.text!r} has an empty entry")
        for entry in entries:
            if _URL.fullmatch(entry) or _WITH_PATH.fullmatch(entry):
                raise ValueError(
                    f"{entry!r} is not an address; write HOST:PORT or unix:PATH, such as "
                    "localhost:50051, and pass tls=True if the server uses TLS"
                )
        self._targets = {entry: [Target(entry)] for entry in entries}
        self._names = {entry: name for entry in entries if (name := _name_in(entry))}

    @property
    def is_one_address(self) -> bool:
        return len(self._targets) == 1 and not self._names

    def resolve(self) -> list[Target]:
        """A name that does not resolve keeps its last addresses; without any, gRPC gets it."""
        for entry, (host, port) in self._names.items():
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError):
                continue
            hosts = sorted({str(address[0]) for *_, address in found})
            self._targets[entry] = [
                Target(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", entry) for ip in hosts
            ]
        return [target for targets in self._targets.values() for target in targets]


def _name_in(entry: str) -> tuple[str, str] | None:
    match = _HOST_AND_PORT.fullmatch(entry)
    if match is None:
        return None
    try:
        ipaddress.ip_address(match[1])
    except ValueError:
        return match[1], match[2]
    return None
