"""`attach`: Adasum's gradient at the tuned run's length, a step stretched to match, and a clock."""

from torch_adasum._attach.attachment import Attachment
from torch_adasum._attach.entry import attach
from torch_adasum._attach.stretch.probe import declare_optimizer

__all__ = ["Attachment", "attach", "declare_optimizer"]
