from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Backend

from torch_adasum._C import Transport

def start() -> tuple[int, int]: ...
def all_gather(text: str) -> list[str]: ...
def connect(ranks: Sequence[int], tag: int, timeout: timedelta) -> tuple[Backend, Transport]: ...
