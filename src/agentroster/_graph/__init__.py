"""The graph: definitions with their arguments resolved, and the code that builds each."""
