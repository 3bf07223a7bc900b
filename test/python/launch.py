"""Runs programs as users do: in processes of their own, from a folder outside the checkout."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time

MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
]


@contextlib.contextmanager
def reserved_port():
    """A port that was only found free may go to a test beside this one before its server starts.

    Linux hands a bound port to nobody else, but lets a server with SO_REUSEADDR listen on it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def python(folder, *arguments, check=True, env=None, launcher=()):
    result = subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchrun(folder, ranks, *arguments, **keywords):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(folder, *launcher, f"--nproc-per-node={ranks}", *arguments, **keywords)


def mpirun(folder, ranks, *arguments, **keywords):
    return python(folder, *arguments, launcher=[*MPIRUN, "-n", str(ranks)], **keywords)


def script(folder, text):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(text))
    return path


def is_listening(port, host="127.0.0.1"):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0


@contextlib.contextmanager
def running_lighthouse(min_replicas=1):
    program = os.path.join(os.path.dirname(__file__), "lighthouse_server.py")
    options = ["--min_replicas", str(min_replicas), "--heartbeat_timeout_ms", "1000"]
    with reserved_port() as port:
        address = f"127.0.0.1:{port}"
        command = [sys.executable, program, "--bind", address, *options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                while not is_listening(port):
                    assert server.poll() is None, "the lighthouse has ended"
                    time.sleep(0.01)
                yield address
            finally:
                server.kill()
