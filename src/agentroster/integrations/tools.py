"""The former home of what is now in `agentroster.adapters`."""

from agentroster.adapters import OfferedTool, invoke_native, native_id, offered_tools, parse_names, permits, wire_name

__all__ = ["OfferedTool", "invoke_native", "native_id", "offered_tools", "parse_names", "permits", "wire_name"]
