"""Runs modules of NumPy's own test suite with couloir installed. The arguments are passed to pytest.

python ffi-shell/python/tests/numpy_suite.py -q numpy._core.tests.test_{multiarray,numeric,ufunc}
"""

import os
import sys

import pytest

import couloir.numpy

couloir.numpy.install()
status = pytest.main(["-c", os.devnull, "-p", "no:cacheprovider", "-m", "not slow", "--pyargs", *sys.argv[1:]])
stats = couloir.memory_stats()
print(f"{stats['allocation.all.allocated']:,} blocks came from couloir")
couloir._host.pool().call("check")
sys.exit(status or stats["allocation.all.allocated"] == 0)
