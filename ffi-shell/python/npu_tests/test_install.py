"""Installing, settings, and whole programs from start to exit."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from npu import MIB, empty, full, gauge, holds, on

import couloir
from couloir import _npu_shim, _shim_cache

PROGRAM = """
    import multiprocessing, sys, torch, torch_npu

    def work():
        global graph, output, pool, kept
        graph, pool = torch.npu.NPUGraph(), torch.npu.MemPool()
        with torch.npu.graph(graph):
            output = torch.ones(1000, device="npu") + 2
        with torch.npu.use_mem_pool(pool):
            kept = torch.ones(1000, device="npu")
        torch.npu.synchronize()
        graph.replay()
        print(torch.npu.get_allocator_backend(), output.cpu().sum().item(), flush=True)

    if __name__ == "__main__":
        work()
        worker = multiprocessing.get_context("spawn").Process(target=work)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("autoload", ["0", "1"])
def test_an_unchanged_program_and_its_worker_run_on_couloir_and_exit_cleanly(tmp_path, autoload):
    (tmp_path / "anything.py").write_text(textwrap.dedent(PROGRAM))
    env = os.environ | {"COULOIR_WITH": "torch_npu", "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
    result = subprocess.run([sys.executable, "anything.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("couloir 3000.0")) == (0, 2), result.stdout + result.stderr
    assert "simulator:" not in result.stderr
    assert "couloir under" not in result.stderr


@on("native")
def test_install_leaves_acl_to_torch_npu_and_only_the_first_call_has_settings():
    couloir.torch_npu.install(mode="tight", alignment="4KiB", idle_budget=0, timeout=5)
    assert gauge("aclInit") == 0
    couloir.torch_npu.install(mode="tight", limit="62MiB")
    for settings in ({"headroom": 0}, {"mode": "steady"}, {"stitch": False}):
        with pytest.raises(couloir.Error, match=f"only the first call.*{next(iter(settings))}"):
            couloir.torch_npu.install(**settings)
    tensors = [empty(1), empty(1)]
    assert tensors[1].data_ptr() - tensors[0].data_ptr() == 4096
    assert couloir.get_limit() == 62 * MIB


@on("native")
def test_what_cannot_work_is_refused_with_what_to_do():
    with pytest.raises(couloir.Error, match="manages no NPU memory"):
        couloir.torch_npu.sleep()
    with pytest.raises(couloir.Error, match=r"needs couloir\.torch_npu\.install"):
        couloir.torch_npu.region("weights")
    for settings in ({"stitch": "0"}, {"headroom": 0.1}, {"headroom": True}, {"stich": False}):
        with pytest.raises(TypeError, match=next(iter(settings))):
            couloir.torch_npu.mem_pool(**settings)
    with pytest.raises(ValueError, match="page size"):
        couloir.torch_npu.mem_pool(page_size="3MiB")
    with pytest.raises(couloir.Error, match="before anything uses an NPU"):
        couloir.torch_npu.install()
    assert torch.npu.get_allocator_backend() == "native"
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"
    with pytest.raises(couloir.Error, match="expandable_segments"):
        couloir.torch_npu.mem_pool()


@on("native")
def test_a_process_can_make_64_mem_pools():
    global pools
    pools = [couloir.torch_npu.mem_pool() for _ in range(64)]
    for value, pool in enumerate(pools[::9]):
        with torch.npu.use_mem_pool(pool):
            assert holds(full(MIB // 2, value), value)
        assert couloir.memory_stats(pool)["reserved_bytes.all.current"] == 2 * MIB
    with pytest.raises(couloir.Error, match="at most 64"):
        couloir.torch_npu.mem_pool()


def test_with_no_compiler_nothing_is_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(_shim_cache, "BESIDE_PACKAGE", tmp_path)
    monkeypatch.setenv("CXX", "absent-c++")
    monkeypatch.setenv("COULOIR_CACHE_DIR", str(tmp_path))
    with pytest.raises(couloir.torch_npu.ShimError, match=r"(?s)apt install g\+\+.*has not been installed"):
        _npu_shim._build()
