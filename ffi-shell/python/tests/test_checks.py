"""COULOIR_CHECK on the host: real C++ operators with bugs under PyTorch, and stray writes under NumPy."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def operators(tmp_path_factory):
    import torch

    from couloir import _compile

    library = tmp_path_factory.mktemp("operators") / "buggy.so"
    _compile._build(Path(__file__).with_name("buggy_operators.cpp"), _compile._flags(torch, ()), library)
    return f"import torch; torch.ops.load_library({str(library)!r}); ops = torch.ops.buggy"


@pytest.fixture
def run(tmp_path):
    """Runs a train.py with only COULOIR_CHECK set. The prelude is line 1, and the code follows."""

    def run(prelude, code, check="1", **env):
        (tmp_path / "train.py").write_text(prelude + textwrap.dedent(code))
        env = {**os.environ, "COULOIR_CHECK": check, **env}
        command = [sys.executable, "train.py"]
        return subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
        )

    return run


def report(result, status=-signal.SIGABRT):
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert result.stderr.startswith("couloir: memory bug: "), result.stderr
    return result.stderr


def passed(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def line_under(heading, text):
    return int(re.search(rf"{heading}.* at:\n +\S*train\.py:(\d+) in", text).group(1))


@pytest.mark.parametrize(
    ("before", "after", "words", "offset"), [(0, 1, "past the end", 4000), (2, 0, "before the start", -8)]
)
def test_torch_stops_at_the_operator_that_writes_outside_its_tensor(run, operators, before, after, words, offset):
    code = f"""
        x = torch.ones(1000)
        y = ops.twice(x, {before}, {after})
        print("went on")
    """
    text = report(run(operators, code))
    assert f"the operator buggy::twice wrote {words} of a block of 4000 bytes, at offset {offset}\n" in text
    assert line_under("Allocated by the operator aten::empty_like, inside buggy::twice", text) == 3


def test_torch_reads_nan_from_unwritten_memory_and_from_beside_a_tensor(run, operators):
    code = """
        for size in (1, 1000, 1 << 20):
            for _ in range(20):
                x = torch.ones(size)
                assert ops.accumulate(x).isnan().all() and ops.total(x, 0, 0) == size
                assert torch.tensor([ops.total(x, 1, 0), ops.total(x, 0, 1)]).isnan().all()
        assert all(torch.empty(9, dtype=kind).isnan().all() for kind in (torch.half, torch.bfloat16, torch.double))
        ops.launch(x, False)
        del x
        torch.zeros(size)
        print(ops.finish())
    """
    assert passed(run(operators, code)) == "nan\n"


@pytest.mark.parametrize(
    "ending", ["pass", "couloir.empty_cache()", "[torch.empty(1 << 24).sum() for _ in range(8)]"]
)
def test_torch_reports_a_late_write_with_both_stacks(run, operators, ending):
    code = f"""
        x = torch.ones(1 << 20)
        ops.launch(x, True)
        del x
        ops.finish()
        import couloir
        {ending}
        assert {ending == "pass"}
    """
    text = report(run(operators, code))
    assert "wrote to a block of 4194304 bytes after its free, at offset 2097152\n" in text
    assert (line_under("Allocated", text), line_under("Freed", text)) == (2, 4)
    assert re.search(r"buggy::launch, at \S*train\.py:3 ", text)


@pytest.mark.parametrize("writes", [False, True])
def test_torch_stops_at_the_very_access_to_a_large_freed_tensor(run, operators, writes):
    code = f"""
        x = torch.ones(4 << 20)
        ops.launch(x, {writes})
        del x
        ops.finish()
    """
    text = report(run(operators, code), -signal.SIGSEGV)
    assert "in a freed block of 16777216 bytes, at offset 8388608\n" in text
    assert (line_under("Freed", text), line_under("Touched by the operator buggy::finish", text)) == (4, 5)


def test_torch_tells_a_stray_write_from_the_next_operator_at_level_2(run, operators):
    code = """
        import ctypes
        x = torch.ones(4)
        ctypes.memset(x.data_ptr() + 16, 0, 1)
        x + 1
    """
    text = report(run(operators, code, check="2"))
    assert "something wrote past the end" in text
    assert line_under("The write came before aten::add", text) == 5


def test_torch_lets_a_program_catch_what_is_found(run, operators):
    code = """
        import couloir, pytest
        with pytest.raises(couloir.MemoryBug, match="buggy::twice wrote past"), couloir.catch_memory_bugs():
            y = ops.twice(torch.ones(3), 0, 1)
            print(y.tolist())
        couloir.check_memory()
    """
    result = run(operators, code)
    assert (result.returncode, result.stdout, result.stderr.count("couloir:")) == (0, "[2.0, 2.0, 2.0]\n", 1)


def test_torch_asks_a_tensor_subclass_nothing(run):
    code = """
        class Logged(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
                print(operator)
                return torch.ones(3)
        Logged._make_subclass(Logged, torch.ones(3), dispatch_sizes_strides_policy="sizes").sin()
    """
    assert passed(run("import torch", code)) == passed(run("import torch", code, check="0")) != ""


def test_torch_hears_of_the_operators_that_a_subclass_runs(run, operators):
    code = """
        class Wrapper(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
                return ops.twice(inner, 0, 1)
        inner = torch.ones(3)
        Wrapper._make_wrapper_subclass(Wrapper, (3,)).sin()
    """
    assert "the operator buggy::twice, inside aten::sin wrote past" in report(run(operators, code))


def test_torch_trains_to_the_same_bits_at_every_level(run):
    code = """
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        optimizer = torch.optim.AdamW(model.parameters())
        for x in torch.utils.data.DataLoader(torch.randn(12, 9, 32), 4, num_workers=1):
            model(x).square().mean().backward()
            optimizer.step()
        print([each.tolist() for each in model.parameters()])
    """
    assert len({passed(run("import torch", code, check)) for check in ("0", "1", "2", "sample")}) == 1


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("ops.total(x, 0, 1)", "past the end of a block of 1024 bytes, at offset 1024"),
        ("ops.total(x, 1, 0)", "before the start of a block of 1024 bytes, at offset -4"),
        ("ops.launch(x, False); del x; ops.finish()", "in a freed block of 1024 bytes, at offset 512"),
    ],
)
def test_torch_faults_at_a_sample_and_tells_its_story(run, operators, bug, words):
    code = f"""
        neighbours = [torch.ones(256) for _ in range(99)]
        while True:
            x = torch.ones(256)
            {bug}
    """
    text = report(run(operators, code, check="sample"), -signal.SIGSEGV)
    assert words in text
    assert (line_under("Allocated", text), line_under("Touched", text)) == (4, 5)


NUMPY = "import ctypes, numpy as np, couloir"


@pytest.mark.parametrize("size", [1, 1000, 5 << 20])
def test_a_write_past_an_array_is_found_at_its_free_from_the_first_byte(run, size):
    code = f"""
        array = np.zeros({size}, np.uint8)
        ctypes.memset(array.ctypes.data + {size}, 0, 1)
        del array
        print("went on")
    """
    text = report(run(NUMPY, code))
    assert f"past the end of a block of {size} bytes, at offset {size}\n" in text
    assert (line_under("Allocated", text), line_under("Freed", text)) == (2, 4)


def test_a_write_past_an_array_that_is_never_freed_is_found_as_others_come_and_go(run):
    code = """
        weights = [np.zeros(8) for _ in range(50)]
        ctypes.memset(weights[20].ctypes.data + 64, 0, 1)
        for _ in range(1000):
            np.ones(3)
        print("went on")
    """
    assert line_under("Allocated", report(run(NUMPY, code))) == 2


def test_a_call_raises_once_and_explains_an_address(run):
    code = """
        import pytest
        array = np.empty(8)
        assert np.isnan(array).all()
        couloir.check_memory()
        ctypes.memset(array.ctypes.data - 1, 0, 1)
        with pytest.raises(couloir.MemoryBug, match="before the start"):
            couloir.check_memory()
        print(couloir.explain_address(f"error 507035 at va={array.ctypes.data + 70:#x}."))
        assert couloir.explain_address(4096) is couloir.explain_address("no address") is None
        assert "at offset 0" in couloir.explain_address(np.uint64(array.ctypes.data))
        pytest.raises(TypeError, couloir.explain_address, array)
    """
    result = run(NUMPY, code)
    assert (result.returncode, result.stderr.count("couloir:")) == (0, 1), result.stderr
    assert "lies past the end of a block of 64 bytes, at offset 70" in result.stdout


def test_zeros_stay_untouched_and_the_quarantine_gives_way_to_a_limit(run):
    code = """
        import resource
        assert not np.zeros(1 << 30, np.uint8)[:: 1 << 24].any()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 300 << 10
        couloir.empty_cache()
        couloir.set_limit("64MiB")
        for size in (1, 4, 4, 60, 1, 2, 61):
            np.ones(size << 20, np.uint8)
        assert couloir.memory_stats()["num_ooms"] == 0
    """
    passed(run(NUMPY, code))


def test_a_fault_is_explained_after_a_handler_that_came_later(run):
    code = """
        import faulthandler
        address = np.ones(16 << 20, np.uint8).ctypes.data
        faulthandler.enable()
        ctypes.string_at(address + (8 << 20), 1)
    """
    result = run(NUMPY, code)
    assert (result.returncode, "in a freed block of 16777216 bytes" in result.stderr) == (-signal.SIGSEGV, True)


def test_a_late_write_is_reported_where_another_handler_would_swallow_the_fault(run):
    code = """
        import signal
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.memset(np.ones(16 << 20, np.uint8).ctypes.data + (8 << 20), 0, 1)
    """
    assert "a block of 16777216 bytes after its free, at offset 8388608" in report(run(NUMPY, code))


def test_a_shrunk_array_has_a_red_zone_at_its_new_end(run):
    code = """
        array = np.arange(4096)
        array.resize(10, refcheck=False)
        assert array.tolist() == [*range(10)]
        ctypes.memset(array.ctypes.data + 80, 0, 1)
    """
    assert "past the end of a block of 80 bytes" in report(run(NUMPY, code))


def test_another_fault_takes_its_usual_course(run):
    result = run(NUMPY, "\nctypes.string_at(8)", check="sample", PYTHONFAULTHANDLER="1")
    assert result.returncode == -signal.SIGSEGV
    assert result.stderr.startswith("Fatal Python error: Segmentation fault")


def test_the_variable_installs_couloir_only_if_nothing_else_says_what_to(run):
    code = "\nimport sys; print('couloir' in sys.modules)"
    assert passed(run("import numpy", code)) == "True\n"
    assert (
        passed(run("import numpy", code, check="0"))
        == passed(run("import numpy", code, COULOIR_WITH="off"))
        == "False\n"
    )
    late = run(NUMPY, "\ncouloir.numpy.install(huge_pages='never')")
    assert (late.returncode, "huge_pages is ignored" in late.stderr) == (0, True)
    wrong = run("import numpy", code, check="all")
    assert (wrong.returncode, 'COULOIR_CHECK="all": expected 0, 1, 2 or sample' in wrong.stderr) == (1, True)


def test_the_setting_counts_like_the_variable(run):
    code = """
        couloir.numpy.install(check=1)
        ctypes.memset((array := np.ones(2)).ctypes.data + 16, 0, 8)
    """
    assert "Found in a check of all blocks" in report(run(NUMPY, code, check=""))


@pytest.mark.parametrize("too_late", ["", "1"])
def test_a_check_does_not_pass_where_checking_is_off(run, too_late):
    code = f"""
        os.environ["COULOIR_CHECK"] = "{too_late}"
        with pytest.raises(ValueError, match="nothing was checked"), couloir.catch_memory_bugs():
            np.ones(3)
    """
    passed(run(NUMPY + ", os, pytest", code, check=""))


@pytest.mark.parametrize("step", [1024, -1024])
def test_an_array_that_is_resized_in_small_steps_seldom_moves(run, step):
    code = f"""
        array, moves = np.ones(2 << 20, np.uint8), 0
        for _ in range(1000):
            before = array.ctypes.data
            array.resize(array.size + {step}, refcheck=False)
            moves += array.ctypes.data != before
        assert moves < 10 and array.sum() == min(array.size, 2 << 20)
    """
    passed(run(NUMPY, code))


def test_an_array_that_keeps_shrinking_gives_its_memory_back(run):
    code = """
        array = np.ones(40 << 20, np.uint8)
        while array.size > 2 << 20:
            array.resize(array.size * 9 // 10, refcheck=False)
        couloir.empty_cache()
        assert couloir.memory_stats()["reserved_bytes.all.current"] < 10 << 20
    """
    passed(run(NUMPY, code))


def test_a_program_with_a_new_stack_each_time_does_not_grow(run):
    code = """
        import random
        def evaluate(depth):
            match depth and random.randint(1, 3):
                case 0: return np.ones(1)
                case 1: return -evaluate(depth - 1)
                case 2: return +evaluate(depth - 1)
                case 3: return abs(evaluate(depth - 1))
        def pages_after(rounds):
            for _ in range(rounds):
                evaluate(16)
            return int(open("/proc/self/statm").read().split()[1])
        random.seed(0)
        assert -pages_after(10_000) + pages_after(20_000) < 1000
        ctypes.memset((array := np.zeros(2)).ctypes.data + 16, 0, 8)
    """
    assert line_under("Allocated", report(run(NUMPY, code))) == 15


def test_a_program_that_keeps_compiling_code_stops_growing_and_still_gets_its_report(run):
    code = """
        def nest(): return inner()
        def pages_after(names):
            for name in names:
                call = lambda: np.empty(1)
                for level in range(10):
                    call = type(call)(nest.__code__.replace(co_filename=f"{name}-{level}"), {"inner": call})
                call()
            return int(open("/proc/self/statm").read().split()[1])
        assert -pages_after(range(110_000)) + pages_after(range(-20_000, 0)) < 1000
        ctypes.memset((array := np.zeros(2)).ctypes.data + 16, 0, 8)
    """
    assert "past the end of a block of 16 bytes" in report(run(NUMPY, code))


def test_a_huge_array_does_not_put_the_samples_off(run):
    code = """
        for _ in range(100):
            np.empty(1 << 30, np.uint8)
        while not couloir.explain_address((array := np.empty(1000)).ctypes.data):
            pass
    """
    passed(run(NUMPY, code, check="sample"))
