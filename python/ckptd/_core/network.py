"""Chooses the address at which each rank's gloo group listens.

gloo takes the address of the host's name. That is loopback on many machines, which an NCCL job never notices.
So the ranks try that address, and then the one by which each reaches the job's store.
"""

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from ckptd._core.errors import Error
from ckptd._core.rendezvous import Rendezvous

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
ADVICE = f"Set {INTERFACE_VARIABLE} on every node to the network interface that joins them, such as eth0"
_CONNECT_TIMEOUT_S = 4  # time for three tries of the kernel's
_SIOCGIFADDR = 0x8915


def choose_address(ranks: Rendezvous, store_host: str | None) -> str | None:
    """All ranks call it together. None leaves the choice to gloo. Raises if the nodes cannot connect."""
    interface = os.environ.get(INTERFACE_VARIABLE, "").split(",")[0]
    networks, routes = zip(*ranks.all_gather([_own_network(), _route_to(store_host)]), strict=True)
    if len(set(networks)) == 1:
        return None
    # The store's own node may reach it over loopback, and then takes its route to another node.
    another_node = next((route for route in routes if _is_routable(route)), None)
    route = routes[ranks.rank] if _is_routable(routes[ranks.rank]) else _route_to(another_node)
    candidates = [_address_of(interface)] * 2 if interface else [_resolve(socket.gethostname()), route]
    faults = []
    for address in candidates:
        # An interface without an IPv4 address is left for gloo to try.
        fault = _find_fault(ranks, networks, address, is_trusted=bool(interface) and address is None)
        if fault is None:
            return None if interface else address
        faults.append(fault)
    raise Error(f"the ranks cannot reach each other: {'; '.join(dict.fromkeys(faults))}. {ADVICE}")


def _find_fault(
    ranks: Rendezvous, networks: tuple[str, ...], address: str | None, is_trusted: bool
) -> str | None:
    """Each rank connects to the next. gloo would try for as long as the job's timeout, and not say why."""
    with _listening(address if _is_routable(address) else None) as port:
        addresses = ranks.all_gather([address, port])
        following = (ranks.rank + 1) % ranks.size
        fault = None
        if port is None and not is_trusted:
            fault = f"rank {ranks.rank} on {socket.gethostname()!r} would listen at {address or 'no address'}"
        elif addresses[following][1] is not None and networks[following] != networks[ranks.rank]:
            try:
                socket.create_connection(tuple(addresses[following]), _CONNECT_TIMEOUT_S).close()
            except OSError as error:
                there = addresses[following][0]
                fault = f"rank {ranks.rank} cannot connect to rank {following} at {there} ({error})"
        return next(filter(None, ranks.all_gather(fault)), None)


@contextlib.contextmanager
def _listening(address: str | None) -> Iterator[int | None]:
    """Gives the port, or None if there is no such address here."""
    with socket.socket(socket.AF_INET6 if address and ":" in address else socket.AF_INET) as listener:
        port = None
        with contextlib.suppress(OSError):
            if address:
                listener.bind((address, 0))
                listener.listen()
                port = listener.getsockname()[1]
        yield port


def _own_network() -> str:
    """Equal for two processes exactly when they share a loopback interface."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{os.stat('/proc/self/ns/net').st_ino}"


def _is_routable(address: str | None) -> bool:
    return address is not None and not ipaddress.ip_address(address).is_loopback


def _resolve(host: str) -> str | None:
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return None


def _route_to(host: str | None) -> str | None:
    """This node's address on the way there. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in (
            socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else ()
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None


def _address_of(interface: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket() as probe:
        return socket.inet_ntoa(
            fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(interface).ljust(40, b"\0"))[20:24]
        )
    return None
