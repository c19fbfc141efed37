"""Files, forks, event loops and threads: what the standard library and anyio leave out."""
