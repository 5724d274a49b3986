"""The check of torch_npu's allocator class, on edited copies of the installed header."""

import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch_npu
from npu import since_2_13

from couloir import _npu_shim
from couloir.torch_npu import ShimError

INSTALLED = Path(torch_npu.__file__).parent
CLEAN_EVENT = r"virtual void cleanEvent\(\) = 0;"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    package = tmp_path / "torch_npu"
    shutil.copytree(INSTALLED / "include", package / "include")
    for name in ("lib", "version.py"):
        (package / name).symlink_to(INSTALLED / name)
    monkeypatch.setattr(_npu_shim, "_package", lambda: package)
    header = package / "include/torch_npu/csrc/core/npu/NPUCachingAllocator.h"

    def edit(pattern, replacement):
        text, count = re.subn(pattern, replacement, header.read_text(), count=1)
        assert count == 1
        header.write_text(text)

    return edit


def test_the_version_does_not_matter(monkeypatch):
    monkeypatch.setattr(torch_npu, "__version__", "2.130.0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert _npu_shim.make(lambda shim: shim.name) == "torch_npu"


def test_neither_do_comments_names_defaults_or_plain_methods(edit):
    before = _npu_shim.compare_class()
    edit(r"virtual void init\(int device_count\)", "virtual void\n init( int /* { */ = int{1} )")
    edit(
        CLEAN_EVENT, '\\g<0> // virtual void setNoSplit();\n void plain() { if (true) { puts("} virtual f();"); } }'
    )
    assert _npu_shim.compare_class() == before


@pytest.mark.parametrize(
    ("replacement", "difference"),
    [
        (
            r"\g<0> virtual void pin(void *at, unsigned long) {}",
            "`void pin(void*, unsigned long)` is new to couloir",
        ),
        (r"\g<0> virtual void cleanEvent(int device) {}", "`void cleanEvent(int)` is new to couloir"),
        ("virtual void cleanEvent(int device) {}", "`void cleanEvent(int)` has changed from `void cleanEvent()`"),
        ("virtual void cleanEvent() const = 0;", "`void cleanEvent() const` has changed from `void cleanEvent()`"),
        ("virtual bool cleanEvent() = 0;", "`bool cleanEvent()` has changed from `void cleanEvent()`"),
        ("void cleanEvent();", "`void cleanEvent()` is missing"),
    ],
)
def test_a_difference_is_named_in_a_warning_if_the_shim_builds(edit, replacement, difference):
    edit(CLEAN_EVENT, replacement)
    with pytest.warns(UserWarning, match=rf"couloir knows:\n  {re.escape(difference)}\nWhat"):
        _npu_shim.make(lambda shim: shim.name)


@since_2_13
def test_a_method_that_the_shim_cannot_override_is_named_in_the_error(edit):
    edit(r",\s*std::shared_ptr<NPUAllocator> allocator = nullptr\) \{", ") {")
    changed = "`void createOrIncrefPool(DeviceIndex, MempoolId_t)` has changed from"
    with pytest.raises(ShimError, match=rf"(?s)did not compile.*{re.escape(changed)}"):
        _npu_shim.make(lambda shim: shim._compile(Path("shim.so")))


def test_a_header_without_the_class_is_an_error(edit):
    edit(r"class NPUAllocator :", "class Renamed :")
    with pytest.raises(ShimError, match="the class NPUAllocator is not in its header"):
        _npu_shim.compare_class()
