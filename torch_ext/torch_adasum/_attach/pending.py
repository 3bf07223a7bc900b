"""The reductions that an optimizer's next step follows, and warnings when the two do not pair."""

import warnings
from collections import Counter, deque

from torch_adasum._attach.stretch import Layer, Norms

# Bounds the memory of an optimizer that is never stepped.
_MOST_KEPT = 1 << 14
# More than a sound loop has in a row. get_state_dict(), for one, takes a step of its own.
_MOST_UNSTEPPED, _MOST_UNREDUCED = 50, 5


class Pending:
    """It outlives its optimizer, and so notices when another has taken that one's place."""

    def __init__(self, kind: str, layers: set[Layer]) -> None:
        self.layers = layers  # the optimizer's
        self.reductions: deque[Norms] = deque(maxlen=_MOST_KEPT)
        self._kind = kind
        self._others_turn = False
        self._unstepped: Counter[Layer] = Counter()  # by a reduction's first layer
        self._unreduced = 0

    def add(self, norms: Norms) -> None:
        if self._others_turn:
            self._others_turn = False
            self.reductions.clear()
        self.reductions.append(norms)
        self._unstepped[norms.layers[0]] += 1
        if self._unstepped[norms.layers[0]] == _MOST_UNSTEPPED and self.layers & {*norms.layers}:
            warnings.warn(
                f"adasum: gradients were reduced {_MOST_UNSTEPPED} times without a step of the "
                f"attached {self._kind}. If another optimizer has taken its place, that one is not "
                "stretched, so give attach all of them. If you accumulate, use no_sync().",
                stacklevel=1,
            )

    def take(self) -> list[Norms]:
        reductions = list(self.reductions)
        self.reductions.clear()
        self._unstepped.clear()
        self._unreduced = 0 if reductions else self._unreduced + 1
        if self._unreduced == _MOST_UNREDUCED:
            warnings.warn(
                f"adasum: {self._kind} took {_MOST_UNREDUCED} steps with no reduction by attach. "
                "If the model was wrapped anew, it has a plain mean until you call attach again.",
                stacklevel=1,
            )
        return reductions

    def forget(self) -> None:
        self.reductions.clear()
        self._others_turn = False

    def see_step_of_another(self) -> None:
        """Where optimizers take turns, one's reductions must not count in the other's next turn."""
        self._others_turn = all(self.layers.isdisjoint(each.used()) for each in self.reductions)
