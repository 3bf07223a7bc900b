"""Torch's own way to start a store listens on every interface, and needs a port chosen for it."""

import socket
from datetime import timedelta

import torch.distributed as dist


def serve_store(
    host: str, everywhere: bool = False, timeout: timedelta = dist.constants.default_pg_timeout
) -> dist.TCPStore:
    """On a free port, and unless `everywhere`, at that address only."""
    family = socket.AF_INET6 if ":" in host and not everywhere else socket.AF_INET
    address = "" if everywhere else host, 0
    listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
