import types
from pathlib import Path

import pytest
import torch

from couloir import _compile
from couloir.torch import ShimError


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and a shim that needs torch's headers and library but compiles in a moment."""
    sources = tmp_path / "sources"
    sources.mkdir()
    (sources / "tiny.cpp").write_text("""
        #include <c10/core/alignment.h>
        namespace c10 { struct Allocator; Allocator *GetCPUAllocator(); }
        extern "C" int alignment() { return c10::GetCPUAllocator() ? c10::gAlignment : 0; }
    """)
    monkeypatch.setattr(_compile, "SOURCES", sources)
    monkeypatch.setenv("COULOIR_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def tiny(framework=torch):
    return _compile.Shim("tiny", framework).load()


def torch_at(folder, version="2.0.0"):
    known = {name: getattr(torch, name) for name in ("version", "compiled_with_cxx11_abi")}
    return types.SimpleNamespace(__file__=str(folder / "__init__.py"), __version__=version, **known)


def test_the_compiler_is_needed_once_for_each_version_of_torch(cache, monkeypatch):
    assert tiny().alignment() == 64
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert tiny().alignment() == 64
    with pytest.raises(ShimError, match=r"needs a C\+\+ compiler.*apt install g\+\+"):
        tiny(torch_at(Path(torch.__file__).parent, "99.0"))
    assert len(list(cache.glob("*.so"))) == 1


def test_a_wheels_own_headers_come_before_those_of_the_prefix(cache, tmp_path):
    wheel = tmp_path / "site packages/torch"
    (wheel / "include/c10/core").mkdir(parents=True)
    (wheel / "include/c10/core/alignment.h").write_text("namespace c10 { const int gAlignment = 5; }")
    (wheel / "lib").mkdir()
    for library in ("lib/libc10.so", "lib/libtorch_cpu.so"):
        (wheel / library).symlink_to(Path(torch.__file__).parent / library)
    assert tiny(torch_at(wheel)).alignment() == 5


def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(cache):
    (_compile.SOURCES / "tiny.cpp").write_text("#error not today")
    with pytest.raises(ShimError, match="not today"):
        tiny()
    assert [file.suffix for file in cache.iterdir()] == [".lock"]


def test_a_compiler_that_is_named_but_absent_is_not_replaced_by_another(cache, monkeypatch):
    monkeypatch.setenv("CXX", "absent-c++ -O1")
    with pytest.raises(ShimError, match=r"CXX=absent-c\+\+ was not found"):
        tiny()


def test_a_damaged_shim_is_built_again(cache, monkeypatch, tmp_path):
    name = Path(tiny()._name).name
    monkeypatch.setenv("COULOIR_CACHE_DIR", str(tmp_path))
    (tmp_path / name).write_bytes(b"")
    assert tiny().alignment() == 64
    assert (tmp_path / name).stat().st_size > 0
