"""This process's copy of the model and its optimizers, as Elastic sees it."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torch_adasum import _compat
from torch_adasum._any_optimizer import Arguments, after_gradients, parameters_of
from torch_adasum._attach import binding
from torch_adasum._attach.checks import check_members_can_change, check_model
from torch_adasum._attach.wrappers.find import find_wrappers
from torch_adasum._elastic import transfer
from torch_adasum._elastic.ddp import Ddp
from torch_adasum._elastic.optimizer_state import GroupSettings, WholeState
from torch_adasum._elastic.snapshot import Snapshot
from torch_adasum._optimizer import DistributedOptimizer, loss_scale


class Replica:
    def __init__(
        self, model: nn.Module, optimizer: Optimizer | Iterable[Optimizer], state: Mapping[str, Any]
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"adasum: Elastic takes a torch.nn.Module, not {type(model).__name__}")
        self._model = check_model(model)
        self._optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        if not self._optimizers or not all(isinstance(o, Optimizer) for o in self._optimizers):
            raise TypeError("adasum: Elastic needs the model's optimizer, or a list of them")
        if not isinstance(state, Mapping):
            raise TypeError(f"adasum: state must be a dict, not {type(state).__name__}")
        for name, each in state.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise TypeError(f"adasum: state[{name!r}] needs state_dict and load_state_dict")
        self._state = {name: state[name] for name in sorted(state, key=str)}

        self._ours = [each for each in self._optimizers if isinstance(each, DistributedOptimizer)]
        modules = [each for each in self._state.values() if isinstance(each, nn.Module)]
        self._modules = nn.ModuleList([model, *modules])
        wrappers = find_wrappers(self._modules)
        if not wrappers and len(self._ours) < len(self._optimizers):
            raise ValueError(
                "adasum: this model is not data-parallel, so the ranks would train apart. Give "
                "Elastic a model in DistributedDataParallel, or a DistributedOptimizer."
            )
        check_members_can_change(wrappers)
        self._ddps = [Ddp(wrapper.owner) for wrapper in wrappers]
        if any(each.join_process_group is not dist.group.WORLD for each in self._ours):
            raise ValueError("adasum: a group whose members can change has no subgroups")
        self._reduced = {each for ddp in self._ddps for each in ddp.reduced}
        for plain in self._optimizers:
            if plain not in self._ours:
                self._check_is_reduced(plain)
        tensors = [*self._modules.parameters(), *self._modules.buffers(), *self._others().buffers()]
        self.gpus = {each.device for each in tensors if each.is_cuda}
        self.syncs_rarely = any(each._replicas.sync_every > 1 for each in self._ours)
        self.optimizer_count = len(self._optimizers)
        self.check_can_be_sent()

    def check_can_be_sent(self) -> None:
        transfer.check(self._model.state_dict(), "the model")
        for optimizer in self._optimizers:
            transfer.check(optimizer.state_dict(), f"this {type(optimizer).__name__}")
        for name, each in self._state.items():
            transfer.check(each.state_dict(), f"state[{name!r}]")

    def _check_is_reduced(self, optimizer: Optimizer) -> None:
        """A DDP that we do not know of would have other buckets on a newcomer."""
        trained = (each for each in parameters_of(optimizer) if each.requires_grad)
        if strays := sum(each not in self._reduced for each in trained):
            raise ValueError(
                f"adasum: {strays} of this {type(optimizer).__name__}'s parameters are not reduced "
                "by a DDP that Elastic knows, so the ranks would train apart. Give it all the "
                "models in an nn.ModuleList, each under a DDP that was made while they needed "
                "gradients, or train those parameters with a DistributedOptimizer."
            )

    def _others(self) -> nn.Module:
        """The tensors that an optimizer trains outside the model."""
        known = set(self._model.parameters())
        trained = [each for o in self._optimizers for each in parameters_of(o)]
        others = nn.Module()
        for index, each in enumerate(each for each in trained if each not in known):
            others.register_buffer(str(index), each)  # which need not be a Parameter
        return others

    def fingerprint(self, settings: object) -> dict[str, str]:
        """Equal for replicas that can train together."""
        parameters = [*self._model.named_parameters(), *self._others().named_buffers()]
        facts = {
            "adasum's options or version": settings,
            "the parameters' names, shapes, dtypes or kind of device": [
                (n, p.shape, p.dtype, p.is_cuda) for n, p in parameters
            ],
            # Their shapes may change in training, and so in a checkpoint.
            "the buffers' names or dtypes": [(n, b.dtype) for n, b in self._model.named_buffers()],
            "DDP's hook or arguments, or its parameters' strides or which are frozen": [
                each.settings() for each in self._ddps
            ],
            "the optimizers or their arguments": [
                [(type(each).__name__, binding.settings_of(each)) for each in self._optimizers],
                [[len(group["params"]) for group in o.param_groups] for o in self._optimizers],
                [
                    (type(o._replicas.optimizer).__name__, o._replicas.settings())
                    for o in self._ours
                ],
            ],
            "the names in state": [*map(str, self._state)],
        }
        return {
            name: hashlib.sha256(repr(value).encode()).hexdigest()[:16]
            for name, value in facts.items()
        }

    def call_before_steps(self, vote: Callable[[Optimizer], None]) -> None:
        """When the reduction is over, and the weights can still go back."""
        for each in self._optimizers:
            if isinstance(each, DistributedOptimizer):
                each._replicas.votes.append(partial(vote, each))
            else:
                each.register_step_pre_hook(partial(self._before_step, vote))

    @_compat.disable_compiler
    def _before_step(
        self, vote: Callable[[Optimizer], None], optimizer: Optimizer, *call: Any
    ) -> Arguments | None:
        def check_and_vote() -> None:
            self._check_is_reduced(optimizer)  # something may have been thawed or added
            vote(optimizer)

        return after_gradients(check_and_vote, *call)

    def has_local_steps(self) -> bool:
        return any(each._strategy.pending.count for each in self._ours)

    def snapshot(self, with_weights: bool, on_host: bool) -> Snapshot:
        large, small = self._large_parts() if with_weights else [], self._small_parts()
        return Snapshot(self._model, *((large, small) if on_host else ([], large + small)))

    def _large_parts(self) -> list[Any]:
        return [_ModelState(self._model), self._others(), *map(WholeState, self._optimizers)]

    def _small_parts(self) -> list[Any]:
        clocks = binding.clocks_of(self._optimizers)
        return [*map(GroupSettings, self._optimizers), *self._state.values(), *clocks]

    def drop_step(self) -> None:
        """Once the group has let go of the gradients."""
        for device in self.gpus:
            torch.cuda.synchronize(device)
        for ours in self._ours:
            ours._strategy.pending.discard()
        self._clear_gradients()
        for each in self._optimizers:
            loss_scale.discard(each)
        for scaler in self._state.values():
            if isinstance(scaler, torch.amp.GradScaler):
                # It forgets a step that did not get that far. Before its first, it has none.
                with contextlib.suppress(AssertionError):
                    scaler.update(scaler.get_scale())

    def _clear_gradients(self) -> None:
        self._modules.zero_grad()
        for each in self._optimizers:
            each.zero_grad()

    def catch_up(self, source: int, behind: list[int]) -> None:
        """All ranks call it. If the group fails meanwhile, nothing has changed."""
        kept: list[tuple[list[Any], bool]] = []
        if behind:
            kept.append((self._large_parts(), dist.get_rank() in behind))
        # A block that was cut short may have moved these on some ranks only.
        kept.append((self._small_parts(), True))
        loads: list[tuple[Any, Any]] = []
        for owners, wanted in kept:
            states = [each.state_dict() for each in owners] if dist.get_rank() == source else None
            if (received := transfer.broadcast(states, source, wanted)) is not None:
                loads += zip(owners, received, strict=True)
        for ddp in self._ddps:
            ddp.restart()
        for each in self._optimizers:
            binding.forget_reductions(each)
        self._clear_gradients()  # an optimizer steps on a gradient of zero, and a newcomer has none
        for owner, state in loads:
            owner.load_state_dict(state)


class _ModelState:
    def __init__(self, model: nn.Module) -> None:
        self._model, self.state_dict = model, model.state_dict

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Torch cannot load into an expanded tensor, such as the position numbers of a transformer.
        for name, buffer in self._model.named_buffers():
            if name in state and transfer.is_dense(buffer) and 0 in buffer.stride():
                buffer.data = buffer.contiguous()
        self._model.load_state_dict(state)
