"""Names: which definition a reference means. Nothing here knows of instances or of the context."""
