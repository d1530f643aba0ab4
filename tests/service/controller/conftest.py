import contextlib

import pytest

from tests.support.rayless import Rayless


@pytest.fixture
def service(tmp_path, monkeypatch):
    with contextlib.closing(Rayless(tmp_path, monkeypatch)) as rayless:
        yield rayless
