import pytest


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    """torch_npu leaves a report in the working directory when it runs out of memory."""
    monkeypatch.chdir(tmp_path)
