"""The ranks' copies of the parameters, and what every strategy does to keep them equal."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from torch_adasum._any_optimizer import parameters_of
from torch_adasum._optimizer import buffers as buffer_copies
from torch_adasum._optimizer import checks
from torch_adasum._reduction import agreement, insight, plain_data
from torch_adasum._reduction.grouping import Grouping
from torch_adasum._reduction.reducer import Reducer, Tensors

GROUPS_IN_FLIGHT = 2


@dataclass
class Replicas:
    optimizer: Optimizer
    outer: Optimizer | None
    reducer: Reducer
    grouping: Grouping
    buffers: buffer_copies.Buffers
    sync_every: int
    latest: insight.Latest | None
    votes: list[Callable[[], None]] = field(default_factory=list)  # Elastic's, which may raise
    shared: set[torch.Tensor] = field(default_factory=set)  # have got rank 0's values

    def parameters(self) -> Tensors:
        return parameters_of(self.optimizer)

    def settings(self) -> dict[str, Any]:
        """All that the ranks must have alike."""
        parameters = self.parameters()
        settings = {
            "op": str(self.reducer.op),
            "compression": str(self.reducer.compression),
            "sync_every": self.sync_every,
            "insight": self.latest is not None,
            "normalize": self.reducer.mesh is not None,
            "outer_optimizer": type(self.outer).__name__ if self.outer else None,
            "number of groups": self.grouping.count,
            **checks.describe(parameters, "parameter"),
            **checks.describe(buffer_copies.tensors_of(self.buffers), "buffer"),
        }
        for index, each in enumerate(parameters):
            settings[f"place in groups for parameter {index}"] = self.grouping.list_of.get(each)
        return settings

    def share_new_parameters(self) -> Tensors:
        """Returns all parameters. Some may have been added through the wrapped optimizer."""
        parameters = self.parameters()
        # Each time, since a trainer wraps the model after the optimizer is made.
        checks.check_not_under_ddp(parameters, self.reducer.group)
        if new := [each for each in parameters if each not in self.shared]:
            checks.check_parameters(parameters)
            agreement.check_settings(self.settings(), self.reducer.group)
            self.broadcast_parameters(new, 0)
            self.shared = set(parameters)
        return parameters

    def broadcast_parameters(self, parameters: Tensors, source: int) -> None:
        """Raises if it fails, on a GPU too, and then leaves no parameter with undefined values."""
        for piece in Grouping().split(parameters):
            # Memory formats may differ between ranks.
            values = [each.detach().clone(memory_format=torch.contiguous_format) for each in piece]
            for value in values:
                dist.broadcast(value, group=self.reducer.group, group_src=source)
            if values[0].is_cuda:
                dist.barrier(self.reducer.group)  # a stream runs on after a failure
            for parameter, value in zip(piece, values, strict=True):
                parameter.detach().copy_(value)

    def broadcast_state(self, optimizer: Optimizer, source: int) -> None:
        is_source = dist.get_rank(self.reducer.group) == source
        own = optimizer.state_dict() if is_source else None
        state = plain_data.broadcast(own, source, self.reducer.group)
        if not is_source:
            optimizer.load_state_dict(state)

    def reducer_for(self, parameters: Tensors, contributors: int) -> Reducer:
        """Its layers are these parameters, and its AVG is a mean over the ranks that contribute."""
        is_mean = self.reducer.op == dist.ReduceOp.AVG
        scale = dist.get_world_size(self.reducer.group) / contributors if is_mean else 1.0
        record = None if self.latest is None else partial(insight.record, self.latest, parameters)
        return replace(self.reducer, scale=lambda: scale, record=record)

    def reduce(
        self,
        parameters: Tensors,
        contributors: int,
        tensors_of: Callable[[Tensors], Tensors],
        on_result: Callable[[Tensors, Tensors], None] = lambda group, tensors: None,
    ) -> None:
        """Reduces each group of parameters' tensors while the next group's are being prepared."""
        in_flight: deque[tuple[Tensors, Tensors, dist.Work]] = deque()

        def finish_oldest() -> None:
            in_flight[0][2].wait()
            on_result(*in_flight.popleft()[:2])

        try:
            for group in self.grouping.split(parameters):
                reducer, tensors = self.reducer_for(group, contributors), tensors_of(group)
                in_flight.append((group, tensors, reducer.start(range(len(group)), tensors)))
                if len(in_flight) == GROUPS_IN_FLIGHT:
                    finish_oldest()
            while in_flight:
                finish_oldest()
        finally:
            # After a failure, the backend must be done with the tensors before they are used again.
            for *_, work in in_flight:
                with contextlib.suppress(dist.DistBackendError):
                    work.wait()

    def conclude(self, contributors: list[int]) -> None:
        """Copies one rank's buffers. If the reduction has failed, it raises and changes none."""
        received = buffer_copies.receive(min(contributors, default=0), self.buffers, self.reducer)
        if any(each.is_cuda for each in self.shared):  # a stream runs on after a failure
            self.reducer.backend.confirm_calls()
        for vote in self.votes:
            vote()
        buffer_copies.overwrite(received)
