"""The decay thread and `os.fork`. CI runs this on each Python, since they count threads at different moments."""

START = """
        import couloir.numpy, numpy as np, os, signal, time, warnings
        from pathlib import Path
        signal.alarm(120)
        resident = lambda: couloir.memory_stats()["couloir.resident_bytes"]
        threads = lambda: int(Path("/proc/self/stat").read_text().rpartition(") ")[2].split()[17])
        def fork():
            if not (child := os.fork()):
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
"""


def test_python_finds_no_thread_to_warn_of_and_the_thread_comes_back(python):
    python(
        START
        + """
        couloir.numpy.install()
        seen = []
        os.register_at_fork(after_in_parent=lambda: seen.append(threads()))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(100):
                fork()
                assert threads() == 2
        assert not caught, caught[0]
        assert seen == [1] * 100, seen
        """,
        OPENBLAS_NUM_THREADS=1,
    )


def test_memory_decays_in_a_program_that_forks_more_often_than_the_delay(python):
    python(
        START
        + """
        couloir.numpy.install(decay=0.5)
        array = np.ones(8 << 20, np.uint8)
        assert resident() >= array.size
        del array
        while resident():
            fork()
        """
    )
