"""What the sweeps share. A *run* is a named tuple of settings, with a `seed` among them."""

import json
import pickle
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

Run = Any


class Losses(NamedTuple):
    validation: float
    test: float


Score = Callable[[Run], Losses]


def remembering(path: Path, kind: type, perform: Score, outcome: type = Losses) -> Score:
    """Appends each finished run to the file, and performs only those that are not in it."""
    path.touch()
    rows = map(json.loads, path.read_text().splitlines())
    done = {kind(**row["run"]): outcome(**row["losses"]) for row in rows}

    def score(run: Run) -> Losses:
        if run not in done:
            done[run] = perform(run)
            with path.open("a") as file:
                print(json.dumps({"run": run._asdict(), "losses": done[run]._asdict()}), file=file)
            print(path.stem, run, done[run], flush=True)
        return done[run]

    return score


class Search:
    """Looks at the validation loss alone."""

    def __init__(self, score: Score, seeds: int) -> None:
        self.score, self.seeds = score, range(seeds)

    def best(self, runs: Iterable[Run]) -> Run:
        return min(
            runs,
            key=lambda run: sum(self.score(run._replace(seed=s)).validation for s in self.seeds),
        )

    def climb(self, start: Run, around: Callable[[Run], list[Run]]) -> Run:
        """Climbs on the first seed. That may be lucky, so all seeds choose among the best."""
        tried, at = {start: self.score(start).validation}, None
        while (top := min(tried, key=tried.__getitem__)) != at:
            at = top
            tried.update((run, self.score(run).validation) for run in around(at))
        return self.best([start, *sorted(tried, key=tried.__getitem__)[:2]])

    def hurry(self, at: Run, around: Callable[[Run], list[Run]]) -> Run:
        """For costly runs: takes the first better neighbour, and trusts the first seed.

        If another seed is then far worse, all seeds choose between that and the next best.
        """
        for run in around(at):
            if self.score(run).validation < self.score(at).validation:
                return self.hurry(run, around)
        losses = [self.score(at._replace(seed=seed)).validation for seed in self.seeds]
        runner_up = min(around(at), key=lambda run: self.score(run).validation)
        return self.best([at, runner_up]) if max(losses) > 1.05 * min(losses) else at

    def test_losses(self, run: Run) -> list[float]:
        return [self.score(run._replace(seed=seed)).test for seed in self.seeds]


def cell(losses: list[float]) -> str:
    return f"{mean(losses):.3f} ± {(max(losses) - min(losses)) / 2:.3f}"


def on_ranks(ranks: int, train: Callable[[], Any], evaluate: Callable[[Any], Any]) -> Any:
    """Trains in forked processes that form an "adasum" group, and evaluates rank 0's model."""

    def work(rank: int, folder: str) -> None:
        dist.init_process_group("adasum", f"file://{folder}/store", rank=rank, world_size=ranks)
        model = train()
        dist.destroy_process_group()
        if rank == 0:
            Path(folder, "losses").write_bytes(pickle.dumps(evaluate(model)))

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), ranks, start_method="fork")
        return pickle.loads(Path(folder, "losses").read_bytes())
