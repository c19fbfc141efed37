"""Components from files: agent folders and plugin definitions."""

from agentroster.sources.folders import AgentFolder, FolderReport
from agentroster.sources.manifests import AgentManifest
from agentroster.sources.plugins import Plugin
from agentroster.sources.problems import Problem

__all__ = ["AgentFolder", "AgentManifest", "FolderReport", "Plugin", "Problem"]
