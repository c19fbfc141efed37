"""Ready-made containers that the examples, tests and docs use."""
