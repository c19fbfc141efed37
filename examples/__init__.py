"""Programs that use agentroster. Run each with `python -m examples.<name>`."""
