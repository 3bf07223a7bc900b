"""Keeps a group's sockets from child processes.

A peer learns of a death when the connection closes, which it does not while a child holds it too.
Neither Gloo nor torch's store tells which descriptors are its own, so they are found in /proc.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from typing import NamedTuple

# Their inodes. A listener stands also for the connections that it accepts.
_kept: set[int] = set()


class _TcpSocket(NamedTuple):
    descriptor: int
    inode: int
    port: int
    listens: bool


@contextlib.contextmanager
def keep_new_connections() -> Iterator[None]:
    """Keeps the TCP connections that the process opens meanwhile."""
    earlier = set(_kept)
    before = set(_inodes().values())
    _kept.difference_update(earlier - before)  # they have been closed
    yield
    new = {descriptor: inode for descriptor, inode in _inodes().items() if inode not in before}
    _keep([each for each in _tcp_sockets(new) if not each.listens])


def keep_server(port: int) -> None:
    """Does nothing unless this process listens there."""
    _keep([each for each in _tcp_sockets(_inodes()) if each.listens and each.port == port])


def _keep(sockets: list[_TcpSocket]) -> None:
    for each in sockets:
        _kept.add(each.inode)
        with contextlib.suppress(OSError):  # a peer may have left already
            os.set_inheritable(each.descriptor, False)


def _inodes() -> dict[int, int]:
    """Of the open sockets, by descriptor."""
    inodes = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                inodes[descriptor] = status.st_ino
    return inodes


def _tcp_sockets(inodes: dict[int, int]) -> Iterator[_TcpSocket]:
    for descriptor, inode in inodes.items():
        with contextlib.suppress(OSError):
            # Told that it is nonblocking, Python leaves its mode alone.
            view = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
            try:
                if view.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                    listens = bool(view.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
                    yield _TcpSocket(descriptor, inode, view.getsockname()[1], listens)
            finally:
                view.detach()


def _let_go_in_child() -> None:
    if not _kept:
        return
    sockets = list(_tcp_sockets(_inodes()))
    served = {each.port for each in sockets if each.listens and each.inode in _kept}
    # The numbers stay taken, since the objects that own them may still close them.
    with open(os.devnull) as nothing:
        for each in sockets:
            if each.inode in _kept or each.port in served:
                os.dup2(nothing.fileno(), each.descriptor, inheritable=False)
    _kept.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
