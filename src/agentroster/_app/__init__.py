"""The app scope as a registry completes it, and the blocks that open runs and overrides in it."""
