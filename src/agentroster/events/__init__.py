"""What the registry reports, how it reaches receivers, and views and listeners to use with it."""

from agentroster.events.log import EventLog, MemoryLog
from agentroster.events.sinks import ConsoleListener, JsonlListener, LogListener, read_events
from agentroster.events.tree import Node, RunTree, printable
from agentroster.events.views import EventView, GraphChanges, StreamedText, ToolTimeline, Usage

__all__ = [
    "ConsoleListener",
    "EventLog",
    "EventView",
    "GraphChanges",
    "JsonlListener",
    "LogListener",
    "MemoryLog",
    "Node",
    "RunTree",
    "StreamedText",
    "ToolTimeline",
    "Usage",
    "printable",
    "read_events",
]
