# The build writes _bindings.py from the C headers, under their names.
from typing import Any

def __getattr__(name: str) -> Any: ...
