"""Has a distributed checkpoint hold one rank's whole model.

Torch shares out the writing of tensors that have one name on all ranks. Under local steps the
ranks' parameters and buffers differ, so that would give a model that no rank had.
"""

import weakref
from typing import Any

from torch.optim import Optimizer

# A model may be saved without its optimizer, or as a copy, so the state itself cannot tell.
stepping_alone: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def planner_for(given: Any) -> Any:
    if not stepping_alone:
        return given
    from torch.distributed.checkpoint import DefaultSavePlanner

    planner = given or DefaultSavePlanner()
    planner.dedup_save_to_lowest_rank = True
    return planner
