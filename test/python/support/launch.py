"""Runs programs as users do: in processes of their own, from a folder outside the checkout."""

import contextlib
import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time

import torch.distributed.run

SECONDS_FOR_A_PROGRAM = 200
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
        timeout=SECONDS_FOR_A_PROGRAM,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchrun(folder, ranks, *arguments, check=True, env=None, imports=None):
    """The launcher is forked, which saves it importing torch. Its ranks are new interpreters.

    With `imports`, the launcher imports those modules and forks its ranks, which saves them that.
    """
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    options += [] if imports is None else ["--run-path", "--start-method=fork"]
    command = [*options, *map(str, arguments)]

    def launch():
        os.chdir(folder)
        if env is not None:
            os.environ.clear()
            os.environ.update(env)
        os.dup2(output.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        sys.stdout, sys.stderr = output, errors
        for name in imports or ():
            importlib.import_module(name)
        torch.distributed.run.main(command)

    with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+") as errors:
        launcher = multiprocessing.get_context("fork").Process(target=launch)
        launcher.start()
        try:
            launcher.join(SECONDS_FOR_A_PROGRAM)
            ended = not launcher.is_alive()
        finally:
            launcher.terminate()  # it then ends its ranks
            launcher.join()
        output.seek(0)
        errors.seek(0)
        result = subprocess.CompletedProcess(
            command, launcher.exitcode, output.read(), errors.read()
        )
    assert ended, f"it timed out: {result.stdout}{result.stderr}"
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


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
