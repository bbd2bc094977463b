"""Which HTTP proxy, if any, a connection goes through."""

import contextlib
import ipaddress
import os
import re
import urllib.parse

from gemmd._transport.addresses import Target

# gRPC's own variables, in its order. The client decides for it, so that errors can name the proxy.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXCEPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")
_HOST = re.compile(r"(?:dns:(?://[^/]*/)?|ipv[46]:)?(?:\[([^]]+)\]|([^:/]+))(?::[0-9]+)?")


def proxy_for(target: Target) -> str:
    """The proxy's URL, or "" to connect directly."""
    proxy = _first_set(_PROXY_VARIABLES)
    found = _HOST.fullmatch(target.address)
    # `no_proxy` lists names, and would not match the addresses that they resolve to.
    if not proxy.startswith("http://") or not found or target.authority:
        return ""
    host = (found[1] or found[2]).lower()
    direct = ["localhost", "127.0.0.0/8", "::1", "0.0.0.0", "::", "unix", "unix-abstract"]
    direct += _first_set(_EXCEPTION_VARIABLES).lower().split(",")
    return "" if any(_covers(entry.strip(), host) for entry in direct) else proxy


def describe(proxy: str) -> str:
    """For an error message: it leaves out any password."""
    address = urllib.parse.urlsplit(proxy).netloc.rpartition("@")[2]
    return f"through the proxy {address} (list the server in no_proxy to go direct)"


def _first_set(variables: tuple[str, ...]) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _covers(entry: str, host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or (bool(entry) and f".{host}".endswith("." + entry.removeprefix(".")))
