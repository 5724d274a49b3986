import ctypes
import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import couloir
import couloir.numpy

MIB = 1 << 20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_statistics_follow_an_array():
    couloir.reset_peak_memory_stats()
    before = couloir.memory_stats()
    with couloir.numpy.install():
        array = np.empty(5 * MIB + 1, np.uint8)
    during = couloir.memory_stats("cpu")
    del array
    after = couloir.memory_stats()

    def growth(stats, key):
        return stats[key] - before[key]

    assert growth(during, "requested_bytes.all.current") == 5 * MIB + 1
    assert growth(during, "allocated_bytes.all.current") == 5 * MIB + 64
    assert growth(during, "allocation.all.current") == 1
    assert during["reserved_bytes.all.current"] >= during["allocated_bytes.all.current"]
    assert growth(after, "allocated_bytes.all.current") == 0
    assert growth(after, "allocation.all.freed") == 1
    assert growth(after, "allocated_bytes.all.peak") == 5 * MIB + 64
    couloir.reset_peak_memory_stats()
    assert growth(couloir.memory_stats(), "allocated_bytes.all.peak") == 0


def test_the_bindings_have_the_layout_that_a_c_compiler_gives(tmp_path):
    bindings = vars(couloir._bindings)
    structs = {
        name: kind
        for name, kind in bindings.items()
        if name.startswith("couloir_") and getattr(kind, "_fields_", 0)
    }
    checks = [f"sizeof({name}) == {ctypes.sizeof(kind)}" for name, kind in structs.items()]
    checks += [
        f"offsetof({name}, {field}) == {getattr(kind, field).offset}"
        for name, kind in structs.items()
        for field, _ in kind._fields_
    ]
    assert {"couloir_config", "couloir_stats", "couloir_torch_npu_block"} <= structs.keys()
    # Python's defaults come from the library, and C's from a macro.
    source = f"""
        #include <string.h>
        #include "torch_npu.h"
        {"".join(f'_Static_assert({check}, "");' for check in checks)}
        int main(void) {{
            couloir_config ours = COULOIR_INIT(couloir_config), theirs;
            return couloir_default_config(&theirs) || memcmp(&ours, &theirs, sizeof ours);
        }}"""
    library, program = Path(couloir.library_path()), tmp_path / "layout"
    command = ["cc", "-xc", "-", "-xnone", library, f"-I{library.parent / 'shims'}", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    subprocess.run([program], env={"LD_LIBRARY_PATH": library.parent}, check=True)


def test_the_host_stitches_nothing():
    stats = couloir.memory_stats("cpu")
    assert stats["couloir.stitched_bytes"] == stats["couloir.view_bytes"] == 0


def test_empty_cache_gives_memory_back_to_the_os():
    with couloir.numpy.install():
        np.ones(128 * MIB, np.uint8)
    resident, reserved = resident_bytes(), couloir.memory_stats()["reserved_bytes.all.current"]
    released = couloir.empty_cache()
    assert released >= 126 * MIB
    assert couloir.memory_stats()["reserved_bytes.all.current"] == reserved - released
    assert resident_bytes() <= resident - 120 * MIB


def test_a_new_limit_also_binds_memory_that_is_cached():
    with couloir.numpy.install():
        np.ones(128 * MIB, np.uint8)
        couloir.set_limit("64MiB")
        assert couloir.memory_stats()["reserved_bytes.all.current"] == 64 * MIB
        with pytest.raises(MemoryError):
            np.ones(128 * MIB, np.uint8)


def test_what_fits_under_the_limit_is_allocated_however_the_holes_lie(python):
    python("""
        import couloir, numpy
        couloir.numpy.install(limit="66MiB")
        arrays = [numpy.full(4 << 20, n, "u1") for n in range(16)]
        del arrays[::2]
        whole = numpy.ones(32 << 20, "u1")
        assert couloir.memory_stats()["reserved_bytes.all.peak"] <= 66 << 20
        assert all(array.min() == array.max() == 2 * n + 1 for n, array in enumerate(arrays))
    """)


@pytest.mark.parametrize(
    ("limit", "size"),
    [("24GiB", 24 << 30), ("1.5 GB", 3 << 29), (4096, 4096), (8e9, 8 * 10**9), (np.int64(7), 7), (None, None)],
)
def test_a_limit_is_taken_as_people_write_it(limit, size):
    couloir.set_limit(limit)
    assert couloir.get_limit() == size


@pytest.mark.parametrize("limit", ["", "lots", "1g\0", -1, 0, 1 << 64, 0.5, float("nan"), True, [1]])
def test_a_bad_limit_is_refused_and_changes_nothing(limit):
    couloir.set_limit("1T")
    with pytest.raises((ValueError, TypeError)):
        couloir.numpy.install(limit=limit)
    assert couloir.get_limit() == 1 << 40
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_a_device_that_couloir_does_not_manage_is_refused():
    with pytest.raises(ValueError, match="not 'cuda:0'"):
        couloir.memory_stats("cuda:0")
    with pytest.raises(couloir.Error, match=r"torch_npu\.install"):
        couloir.memory_stats("npu:0")


def test_the_host_pool_takes_its_limit_but_not_its_backend_from_the_environment(python):
    code = "import couloir, numpy; couloir.numpy.install(); print(numpy.ones(3).sum(), couloir.get_limit())"
    assert python(code, COULOIR_LIMIT="512m", COULOIR_BACKEND="acl").stdout == f"3.0 {512 * MIB}\n"


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("COULOIR_LIMIT", "plenty")
    command = [sys.executable, "-c", "import couloir; couloir.numpy.install()"]
    assert 'ValueError: COULOIR_LIMIT="plenty"' in subprocess.run(command, capture_output=True, text=True).stderr


def test_importing_the_package_imports_no_framework(python):
    python("import couloir, sys; assert not {'numpy', 'torch'} & set(sys.modules)")
