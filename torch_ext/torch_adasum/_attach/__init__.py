"""`attach`: Adasum's gradient at the tuned run's length, a step stretched to match, and a clock."""

from torch_adasum._attach.attachment import Attachment
from torch_adasum._attach.binding import clocks_of, forget_reductions, settings_of
from torch_adasum._attach.entry import attach

__all__ = ["Attachment", "attach", "clocks_of", "forget_reductions", "settings_of"]
