import pytest


@pytest.fixture(autouse=True)
def poisoned_allocations(poisoned_allocations):
    """For every test here."""
