import pytest


@pytest.fixture
def hear():
    """Registers a listener that keeps what it gets, and returns the list."""

    def hear(registry, name="ear", **options):
        events = []
        registry.listeners.register(name, events.append, **options)
        events.clear()
        return events

    return hear
