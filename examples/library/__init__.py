"""Agents from folders and a plugin, on a small library of notes. Its container is `containers.library.Library`."""
