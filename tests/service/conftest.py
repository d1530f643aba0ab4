import pytest

from everstep.service.store.database import open_database


@pytest.fixture
def engine(url):
    """Of the database that the module's `url` fixture names."""
    engine = open_database(url)
    yield engine
    engine.dispose()
