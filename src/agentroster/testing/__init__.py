"""For an app's tests: a recorder of events, fakes, and deterministic ids and time."""

from agentroster.testing.determinism import deterministic
from agentroster.testing.fakes import FakeAgent, FakeCall, FakeGraph, FakeModel, FakeTool
from agentroster.testing.recorder import EventRecorder

__all__ = ["EventRecorder", "FakeAgent", "FakeCall", "FakeGraph", "FakeModel", "FakeTool", "deterministic"]
