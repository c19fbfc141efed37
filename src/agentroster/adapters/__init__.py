"""The operations that an adapter needs, for an agent framework, a server or a tool of your own."""

from agentroster._app.blocks import RunBlock
from agentroster._gate.approvals import presenting
from agentroster._gate.model_calls import ModelCall, ModelChoice
from agentroster._gate.resuming import PausedOn, Resume, Resumes, Versions
from agentroster._gate.streams import Send, Streams
from agentroster._providers.arguments import check_type
from agentroster._registry.batches import Batches
from agentroster._registry.layers import LayerHandle, OpenRun, Unnamed, current_run, has_tenants, unbound
from agentroster._registry.releases import on_versions, saved_versions
from agentroster._registry.snapshot import ComponentRecord
from agentroster._reporting.companions import Companion, accompany
from agentroster._reporting.span_blocks import SpanBlock
from agentroster._values.content import as_tool_result
from agentroster._values.foreign import ForeignTool
from agentroster.adapters.agents import Turn, agent_source
from agentroster.adapters.inspection import (
    follow_aliases,
    pin_tenant,
    registry_in,
    tap_events,
    unlock,
    use_ids_and_clock,
)
from agentroster.adapters.models import ModelGate, calling_gate, calling_registry, current_model_call
from agentroster.adapters.pauses import Decision, Pause, Question, pause_in, read_pauses_with
from agentroster.adapters.runs import (
    access_digest,
    current_config,
    known_tenants,
    on_invalidate,
    outside_any_run,
    quiet_run,
    request_run,
    require_run,
    serve_sync,
)
from agentroster.adapters.text import AnswerScrubber, scrub
from agentroster.adapters.tools import (
    OfferedTool,
    ToolOffer,
    call_tool,
    declare_pauses,
    in_thread,
    invoke_native,
    native_id,
    offered_tools,
    parse_names,
    permits,
    report_unoffered,
    wire_name,
)

__all__ = [
    "AnswerScrubber",
    "Batches",
    "Companion",
    "ComponentRecord",
    "Decision",
    "ForeignTool",
    "LayerHandle",
    "ModelCall",
    "ModelChoice",
    "ModelGate",
    "OfferedTool",
    "OpenRun",
    "Pause",
    "PausedOn",
    "Question",
    "Resume",
    "Resumes",
    "RunBlock",
    "Send",
    "SpanBlock",
    "Streams",
    "ToolOffer",
    "Turn",
    "Unnamed",
    "Versions",
    "access_digest",
    "accompany",
    "agent_source",
    "as_tool_result",
    "call_tool",
    "calling_gate",
    "calling_registry",
    "check_type",
    "current_config",
    "current_model_call",
    "current_run",
    "declare_pauses",
    "follow_aliases",
    "has_tenants",
    "in_thread",
    "invoke_native",
    "known_tenants",
    "native_id",
    "offered_tools",
    "on_invalidate",
    "on_versions",
    "outside_any_run",
    "parse_names",
    "pause_in",
    "permits",
    "pin_tenant",
    "presenting",
    "quiet_run",
    "read_pauses_with",
    "registry_in",
    "report_unoffered",
    "request_run",
    "require_run",
    "saved_versions",
    "scrub",
    "serve_sync",
    "tap_events",
    "unbound",
    "unlock",
    "use_ids_and_clock",
    "wire_name",
]
