"""`Elastic`: training that goes on when ranks are lost, and takes new ones in."""

from torch_adasum._elastic.elastic import Elastic
from torch_adasum._elastic.record import JobFinished

__all__ = ["Elastic", "JobFinished"]
