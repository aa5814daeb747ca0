"""Which network interface gloo listens on."""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil


def choose_interface(store: Any, rank: int, size: int) -> None:
    """Keep gloo off the loopback interface when there are other nodes. Every rank calls this, with their `store`.

    Gloo listens on the address of its node's name, and on loopback where the name has none. Ubuntu gives the name
    a loopback address. No other node can reach either, so such a rank takes the interface by which the ranks met.
    """
    with socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))) as connection:
        own = connection.getsockname()[0]
        main = connection.getpeername()[0]
    start = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps its store when it starts ranks again
    keys = [f"route {start} {other}" for other in range(size)]
    store.set(keys[rank], main)
    if "GLOO_SOCKET_IFNAME" in os.environ or _name_is_reachable():
        return
    if _is_loopback(own):  # this is rank 0's node, and only the other nodes know where they found it
        found_at = (store.get(key).decode() for key in keys)
        own = next((address for address in found_at if not _is_loopback(address)), own)
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address.partition("%")[0] == own for one in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _name_is_reachable() -> bool:
    """Gloo takes the first of the name's addresses that it can listen on."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as listener:
                listener.bind(address)
                return not _is_loopback(str(address[0]))
    return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
