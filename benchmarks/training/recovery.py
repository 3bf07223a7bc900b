"""The time from killing rank 0 to the next finished step: under Elastic, and on stock Gloo under
`torchrun --max-restarts`.

The restarted job has its best case: a checkpoint of the very step, and no work to repeat.
"""

import argparse
import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_adasum as adasum

RANKS, WIDTH, DEPTH, STEADY_STEPS = 3, 1024, 8, 20


class Step(NamedTuple):
    process: int
    ranks: int
    began: float
    ended: float


def train(method: str, checkpoint: str) -> None:
    if method == "gloo":
        # A restarted job finds the first one's addresses in torchrun's store.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    else:
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("adasum", **alone, enable_reconfigure=True)
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    guard: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if method != "gloo":
        adasum.attach(model, optimizer)
        guard = adasum.Elastic(model, optimizer, lighthouse=method)
    elif os.path.exists(checkpoint):
        for owner, state in zip((model, optimizer), torch.load(checkpoint), strict=True):
            owner.load_state_dict(state)
    while True:
        with guard:
            began = time.monotonic()
            optimizer.zero_grad()
            model(torch.randn(32, WIDTH)).square().mean().backward()
            optimizer.step()
            if dist.get_rank() == 0:
                if method == "gloo" and not os.path.exists(checkpoint):
                    torch.save([model.state_dict(), optimizer.state_dict()], checkpoint)
                line = f"{os.getpid()} {dist.get_world_size()} {began} {time.monotonic()}\n"
                os.write(1, line.encode())


class Job(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        reading, self._writing = os.pipe()
        self.callback(os.close, self._writing)
        self.steps: Iterator[Step] = (
            Step(int(words[0]), int(words[1]), *map(float, words[2:]))
            for words in map(str.split, self.enter_context(open(reading)))  # noqa: SIM115
        )

    def start(self, *command: str) -> None:
        process = subprocess.Popen(command, stdout=self._writing, stderr=subprocess.DEVNULL)
        self.enter_context(process)
        self.callback(process.terminate)

    def lose_rank_0(self, how: int = signal.SIGKILL) -> tuple[float, float]:
        """Returns the seconds of a usual step, and those from the loss to the next step's end."""
        full = (each for each in self.steps if each.ranks == RANKS)
        steady = [next(full) for _ in range(STEADY_STEPS)]
        usual = statistics.median(each.ended - each.began for each in steady)
        time.sleep(usual / 2)
        os.kill(steady[-1].process, how)
        lost = time.monotonic()
        after = next(each for each in self.steps if each.process != steady[-1].process)
        if how == signal.SIGSTOP:
            os.kill(steady[-1].process, signal.SIGKILL)
        return usual, after.ended - lost


def with_restarts() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, Job() as job:
        job.start(
            *("torchrun", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"),
            *(f"--nproc-per-node={RANKS}", __file__, "--train", "gloo", f"{folder}/checkpoint"),
        )
        usual, recovery = job.lose_rank_0()
    return {"Gloo: a step": usual, "Gloo: from the loss to the next step": recovery}


def with_elastic() -> dict[str, float]:
    with socket.socket() as holder, Job() as job:
        # While it is bound, only a server that names this port can get it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        rank = sys.executable, __file__, "--train", address, ""
        job.start(
            *("torchft_lighthouse", "--bind", address, "--min_replicas", "1"),
            *("--heartbeat_timeout_ms", "1000"),
        )
        for _ in range(RANKS):
            job.start(*rank)
        usual, recovery = job.lose_rank_0()
        job.start(*rank)
        before = next(job.steps)
        while (step := next(job.steps)).ranks < RANKS:
            before = step
        after_stop = job.lose_rank_0(signal.SIGSTOP)[1]
    return {
        "Elastic: a step": usual,
        "Elastic: from the loss to the next step": recovery,
        "Elastic: the pause while a replacement joins": step.began - before.ended,
        "Elastic: from a stop to the next step": after_stop,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train(*arguments.train)
    rounds = [with_restarts() | with_elastic() for _ in range(arguments.rounds)]
    for name in rounds[0]:
        seconds = [each[name] for each in rounds]
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: {statistics.median(seconds):.2f} s ({spread})")


if __name__ == "__main__":
    main()
