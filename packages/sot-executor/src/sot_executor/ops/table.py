"""To be deleted: import from `ops` and `ops.indexing`."""

from sot_executor.ops import OPS as RULES
from sot_executor.ops.indexing import GET_ITEM, SET_ITEM

__all__ = ["GET_ITEM", "RULES", "SET_ITEM"]
