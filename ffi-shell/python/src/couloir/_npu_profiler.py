"""Makes the Ascend profiler pair our frees with their allocations.

An allocator other than torch_npu's own can reach it only through torch's hook, which marks every event as an
allocation. The size still has its sign, so the parser can be told the rest.
"""

import functools
import importlib
from typing import Any

_ALLOCATION, _FREE = 0, 1


def correct_parser() -> None:
    try:
        record = importlib.import_module("torch_npu.profiler.analysis.prof_bean._memory_use_bean").MemoryUseBean
    except (ImportError, AttributeError):
        return  # Each free then has a row of its own in operator_memory.csv.
    parse = record.__init__

    @functools.wraps(parse)
    def parse_and_correct(self: Any, *arguments: Any, **keywords: Any) -> None:
        parse(self, *arguments, **keywords)
        fields = vars(self)
        if fields.get("_data_type") == _ALLOCATION and fields.get("_total_active") == 0:
            fields["_data_type"] = _FREE if self.alloc_size < 0 else _ALLOCATION
            fields["_total_active"] = fields.get("_total_allocated", 0)

    record.__init__ = parse_and_correct
