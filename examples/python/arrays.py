"""NumPy under a memory limit, recorded for `couloir report`."""

import tempfile
from pathlib import Path

import numpy as np

import couloir.numpy

trace = Path(tempfile.mkdtemp()) / "trace.csv"

with couloir.numpy.install(limit="256MiB"), couloir.record(trace):
    for rows in (100_000, 400_000, 1_600_000):
        try:
            table = np.random.default_rng(0).random((rows, 16))
            print(f"{rows} rows: {np.sqrt(table * table + 1).mean():.4f}")
        except MemoryError as error:
            print(f"{rows} rows: {error}")
        table = np.empty(0)
        couloir.mark_step()

print(f"To see where the memory went: couloir report {trace} -o report.html")
