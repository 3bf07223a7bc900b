"""Serving torch's store, whose own way listens on every interface and needs a port chosen."""

import socket
from datetime import timedelta

import torch.distributed as dist

from torch_adasum._group import sockets


def serve_store(
    host: str,
    everywhere: bool = False,
    timeout: timedelta = dist.constants.default_pg_timeout,
    port: int = 0,
) -> dist.TCPStore:
    """By default on a free port, and unless `everywhere`, at that address only."""
    if everywhere:
        both = socket.has_dualstack_ipv6()
        family, address = (socket.AF_INET6 if both else socket.AF_INET), ""
    else:
        both, family, address = False, (socket.AF_INET6 if ":" in host else socket.AF_INET), host
    listener = socket.create_server(
        (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )
    port = listener.getsockname()[1]
    sockets.keep_server(port)
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def keep_from_children(store: dist.Store) -> None:
    """If this process serves it. After its death, a child would leave the clients unanswered."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        sockets.keep_server(store.port)
