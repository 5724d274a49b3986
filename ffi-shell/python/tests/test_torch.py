import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import couloir
import couloir.torch

MIB = 1 << 20


def count(key="allocation.all.allocated"):
    return couloir.memory_stats()[key]


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for side in (32, 96, 48):
        optimizer.zero_grad()
        model(torch.randn(4, 3, side, side)).square().sum().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def test_training_gives_the_same_weights_and_leaks_nothing():
    expected, allocations, live = train(), count(), count("requested_bytes.all.current")
    with couloir.torch.install():
        assert train() == expected
    gc.collect()
    assert count() > allocations + 100
    assert count("requested_bytes.all.current") == live


def test_a_with_block_takes_new_tensors_only_while_it_lasts():
    with couloir.torch.install():
        with couloir.torch.install():
            pass
        start = count()
        inside = torch.empty(1000)
        assert count() == start + 1
    torch.empty(1000)
    assert count() == start + 1
    live = count("requested_bytes.all.current")
    assert inside.data_ptr() % 64 == 0
    del inside
    assert count("requested_bytes.all.current") == live - 4000


def test_empty_resized_and_lazily_cloned_tensors():
    with couloir.torch.install():
        tensor = torch.empty(0)
        assert tensor.data_ptr() == 0
        tensor.resize_(4).fill_(7).resize_(MIB)
        clone = tensor._lazy_clone()
        clone[0] = 1
    assert (tensor[:4].tolist(), clone[:4].tolist()) == ([7, 7, 7, 7], [1, 7, 7, 7])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_tensors_made_earlier_go_back_to_their_own_allocator_and_exit_is_clean(python):
    result = python("""
        import builtins, couloir.torch, mmap, torch
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
        early = torch.ones(16 << 20).to_mkldnn()
        builtins.kept = [torch.ones(9).to_mkldnn(), torch.ones(9)]

        with couloir.torch.install():
            before = resident()
            del early
            assert resident() < before - (60 << 20)
            late = torch.ones(1 << 20).to_mkldnn()
        assert couloir.memory_stats()["requested_bytes.all.current"] >= 4 << 20
        del late
        assert couloir.memory_stats()["requested_bytes.all.current"] == 0

        couloir.torch.install()
        kept += [torch.ones(9).to_mkldnn(), torch.ones(9), kept]
    """)
    assert result.stderr == ""


@pytest.mark.parametrize("size", [128 * MIB, 1 << 62])
def test_out_of_memory_is_torchs_exception_with_the_reason(size):
    with couloir.torch.install(limit="64MiB"):
        kept = torch.ones(MIB)
        with pytest.raises(torch.OutOfMemoryError, match=r"couloir: .*(limit is reached|address)"):
            torch.empty(size, dtype=torch.uint8)
        assert (kept + kept).sum() == 2 * MIB


def test_threads_share_the_pool():
    def work(number):
        tensors = [torch.full((size * 1009,), number) for size in range(1, 200, 7)]
        return tensors[number % len(tensors)] if all((t == number).all() for t in tensors) else None

    start = count()
    with couloir.torch.install(), ThreadPoolExecutor(4) as executor:
        assert [tensor[-1].item() for tensor in executor.map(work, range(40))] == list(range(40))
    assert count() > start + 40 * 29


class Rows(Dataset):
    def __init__(self):
        self.table = torch.arange(24.0).repeat(100_000, 1).T

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        start = count()
        row = self.table[index] * 2
        return row, count() > start


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")
def test_workers_forked_while_another_thread_allocates():
    library, forking = ctypes.CDLL(couloir.library_path()), True

    def churn():
        # Straight into the pool, so that its lock is the only one that a fork can find taken.
        pool, block = couloir._host.pool().handle, ctypes.c_void_p()
        while forking:
            library.couloir_pool_allocate(
                pool, ctypes.c_uint64(3 * MIB), ctypes.c_uint64(0), None, ctypes.byref(block)
            )
            library.couloir_pool_free(pool, block)
            couloir.empty_cache()

    with couloir.torch.install(), ThreadPoolExecutor(1) as executor:
        churning = executor.submit(churn)
        try:
            loader = DataLoader(Rows(), batch_size=4, num_workers=2, multiprocessing_context="fork", timeout=60)
            batches = [batch for _ in range(3) for batch in loader]
        finally:
            forking = False
        churning.result()
    assert torch.cat([rows[:, -1] for rows, _ in batches]).tolist() == list(range(0, 48, 2)) * 3
    assert all(pooled.all() for _, pooled in batches)


def test_the_profiler_still_sees_memory():
    with couloir.torch.install(), torch.profiler.profile(profile_memory=True) as profile:
        kept = torch.empty(MIB)
    assert max(event.cpu_memory_usage for event in profile.events()) == kept.nbytes
