"""COULOIR_WITH, in new interpreters that read the installed wheel's .pth file."""

import os
import shlex
import subprocess
import sys
import textwrap

import pytest

ON_COULOIR = """
def numpy_is_on_couloir():
    import numpy
    return numpy._core.multiarray.get_handler_name(numpy.ones(9)) == "couloir"

def torch_is_on_couloir():
    import couloir, torch
    before = couloir.memory_stats()["requested_bytes.all.current"]
    tensor = torch.empty(1 << 20)
    return couloir.memory_stats()["requested_bytes.all.current"] - before == tensor.nbytes
"""


@pytest.fixture
def run(tmp_path):
    """Runs code as a script, beside the files that `write` made. Gives what it printed, or else its errors."""

    def run(names, code, *, status=0, **env):
        write(tmp_path, {"main.py": ON_COULOIR + textwrap.dedent(code)})
        env = {**os.environ, "COULOIR_WITH": names, **env}
        env = {name: str(value) for name, value in env.items() if value is not None}
        command = [sys.executable, tmp_path / "main.py"]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=False)
        assert result.returncode == status, result.stdout + result.stderr
        assert not (result.stdout if status else result.stderr)
        return result.stderr if status else result.stdout.splitlines()

    return run


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.mark.parametrize("names", [None, ""])
def test_without_the_variable_nothing_of_ours_is_loaded(run, names):
    code = """
        import sys, numpy
        assert not [name for name in sys.modules if "couloir" in name]
        assert "libcouloir" not in open("/proc/self/maps").read()
    """
    run(names, code)


@pytest.mark.parametrize("names", ["off", "0", " False ", "no", "NONE"])
def test_off_installs_nothing(run, names):
    run(names, "import sys; assert not numpy_is_on_couloir() and 'couloir' not in sys.modules")


def test_only_what_is_named_and_imported_is_loaded(run):
    code = """
        import sys
        assert not {"couloir", "numpy"} & sys.modules.keys()
        assert numpy_is_on_couloir()
        assert not {"torch", "torch_npu", "vllm", "sglang"} & sys.modules.keys()
    """
    run("torch_npu, vllm,sglang,torch,numpy,", code)
    run("torch", "assert not numpy_is_on_couloir()")


@pytest.mark.parametrize("first", ["torch", "couloir.torch"])
def test_torch_and_the_numpy_that_it_imports(run, first):
    run("torch,numpy", f"import {first}; assert torch_is_on_couloir() and numpy_is_on_couloir()")


def test_a_plug_in_that_imports_its_framework_is_installed(run):
    run("numpy", "from couloir.numpy import install; assert numpy_is_on_couloir()")


def test_the_programs_own_with_block_does_not_undo_it(run):
    code = """
        import couloir
        with couloir.numpy.install():
            pass
        assert numpy_is_on_couloir()
    """
    run("numpy", code)


@pytest.mark.parametrize("first", ["os", "numpy"])
def test_workers_and_subprocesses(run, first):
    code = f"""
        import {first}, multiprocessing, subprocess, sys
        if sys.argv[1:]:
            print(numpy_is_on_couloir())
        elif __name__ == "__main__":
            subprocess.run([sys.executable, __file__, "child"])
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(numpy_is_on_couloir), flush=True)
    """
    assert run("numpy", code, PYTHONWARNINGS="ignore") == ["True"] * 4


@pytest.mark.parametrize("names", ["nunpy", "numpy,Torch", "numpy torch", "numpy,off", "1"])
def test_an_unknown_name_stops_the_process(run, names):
    (error,) = run(names, "print('ran')", status=1).splitlines()
    assert repr(names.split(",")[-1]) in error
    assert "numpy, torch, torch_npu, vllm, sglang" in error


def test_a_failure_stops_the_process_from_inside_a_thread_and_a_try(run):
    code = """
        import contextlib, threading
        def optional():
            with contextlib.suppress(BaseException):
                import numpy
        thread = threading.Thread(target=optional)
        thread.start()
        thread.join()
        print("went on")
    """
    error = run("numpy", code, status=1, COULOIR_LIMIT="plenty").splitlines()[-1]
    assert error.startswith("couloir: COULOIR_WITH asks for couloir.numpy.install(), which failed")
    assert "COULOIR_LIMIT" in error


def test_the_compiler_is_not_asked_to_install_anything(run, tmp_path):
    compiler = shlex.join([sys.executable, "-c", "import os; exit(f\"saw {os.getenv('COULOIR_WITH')}\")"])
    error = run("torch", "import torch", status=1, CXX=compiler, COULOIR_CACHE_DIR=tmp_path / "shims")
    assert "the shim did not compile" in error
    assert "saw None" in error


def test_importlib_sees_the_framework_as_it_would_without_us(run):
    code = """
        import importlib.machinery, importlib.resources, importlib.util, pkgutil, sys, warnings
        spec, plain = importlib.util.find_spec("numpy"), importlib.machinery.PathFinder.find_spec("numpy")
        print(spec == plain, plain == spec, hash(spec.loader) == hash(plain.loader), "numpy" in sys.modules)
        print(isinstance(spec.loader, importlib.machinery.SourceFileLoader), repr(spec.loader).split()[0])
        print(spec.loader.get_filename("numpy"), importlib.util.find_spec("vllm"))
        print(len(pkgutil.get_data("numpy", "version.py")))
        import numpy
        print(type(numpy.__loader__), type(numpy.__spec__.loader), type(numpy.__spec__))
        print(importlib.resources.files("numpy"), [each.name for each in pkgutil.iter_modules(numpy.__path__)])
        warnings.simplefilter("ignore")
        print(importlib.reload(numpy) is numpy, type(numpy.__loader__))
        print(numpy_is_on_couloir())
    """
    assert run("numpy,vllm", code) == [*run(None, code)[:-1], "True"]


def test_a_lazy_import_is_seen_when_it_happens(run):
    code = """
        import importlib.util, sys
        spec = importlib.util.find_spec("numpy")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        numpy = sys.modules["numpy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(numpy)
        assert "couloir" not in sys.modules
        assert numpy.ones(1) and numpy_is_on_couloir()
    """
    run("numpy", code)


def test_a_framework_that_an_earlier_pth_file_imported(run):
    code = """
        import numpy, os, site, sysconfig
        os.environ["COULOIR_WITH"] = "numpy"
        site.addsitedir(sysconfig.get_path("platlib"))
        assert numpy_is_on_couloir()
    """
    run(None, code)


class TestOrder:
    """Fake packages, which print when they finish importing and when they are installed."""

    @pytest.fixture(autouse=True)
    def fakes(self, tmp_path):
        files = {
            "torch.py": "import torch_npu; print('torch')",
            "torch_npu.py": "import torch; print('torch_npu')",
            "couloir/__init__.py": "",
            "couloir/torch.py": "import torch\ndef install(): print('install torch')",
            "couloir/torch_npu.py": """
                def install(by=""):
                    import torch_npu
                    print(f"install torch_npu{by}")
            """,
        }
        write(tmp_path, files)

    @pytest.mark.parametrize(
        ("first", "expected"),
        [
            ("torch", ["torch_npu", "torch", "install torch", "install torch_npu"]),
            ("torch_npu", ["torch", "install torch", "torch_npu", "install torch_npu"]),
            ("couloir.torch", ["torch_npu", "torch", "install torch_npu", "install torch"]),
        ],
    )
    def test_a_plug_in_waits_for_all_that_it_needs(self, run, first, expected):
        assert run("torch_npu,torch", f"import {first}") == expected

    def test_the_real_torch_autoloads_torch_npu(self, run, tmp_path):
        (tmp_path / "torch.py").unlink()
        files = {
            "torch_npu.py": "import torch\ndef _autoload(): print('autoload')",
            "torch_npu-1.dist-info/METADATA": "Name: torch_npu\nVersion: 1",
            "torch_npu-1.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload",
        }
        write(tmp_path, files)
        printed = run("torch_npu", "import torch", TORCH_DEVICE_BACKEND_AUTOLOAD=1)
        assert printed == ["autoload", "install torch_npu"]

    @pytest.mark.parametrize("name", ["vllm", "sglang"])
    def test_a_server_implies_torch_npu(self, run, name):
        assert run(name, "import torch") == ["torch_npu", "torch", "install torch_npu"]

    def test_the_programs_own_install_is_not_entered_again(self, run):
        printed = run("torch_npu", "import couloir.torch_npu; couloir.torch_npu.install(' by hand')")
        assert printed == ["torch", "torch_npu", "install torch_npu by hand"]

    def test_a_second_reading_of_the_pth_file_or_a_reload_installs_nothing(self, run):
        code = """
            import importlib, site, sysconfig, torch
            site.addsitedir(sysconfig.get_path("platlib"))
            importlib.reload(torch)
        """
        assert run("torch", code) == ["torch_npu", "torch", "install torch", "torch"]

    @pytest.mark.parametrize(
        ("file", "text"),
        [("torch.py", "fail_once()"), ("couloir/torch.py", "def install(): fail_once(); print('install torch')")],
    )
    def test_an_import_that_was_cut_short_can_be_repeated(self, run, tmp_path, file, text):
        write(tmp_path, {file: f"from __main__ import fail_once\n{text}"})
        code = """
            def fail_once(failures=[KeyboardInterrupt]):
                if failures:
                    raise failures.pop()
            try:
                import torch
            except KeyboardInterrupt:
                print("interrupted")
            import torch
        """
        assert [line for line in run("torch", code) if line.startswith("in")] == ["interrupted", "install torch"]
