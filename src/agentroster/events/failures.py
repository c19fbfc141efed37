"""Logging failures that no caller sees, without what might be a secret."""

from __future__ import annotations

import logging
import traceback

from agentroster.errors import RegistryError

logger = logging.getLogger("agentroster")


def log_failure(what: str, error: BaseException) -> None:
    """Log where `error` came from. Unless it is the registry's own, its message stays out: it may hold a key."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            log_failure(what, inner)
        return
    steps = traceback.walk_tb(error.__traceback__)
    where = (f'\n  File "{f.f_code.co_filename}", line {line}, in {f.f_code.co_name}' for f, line in steps)
    message = f": {error}" if isinstance(error, RegistryError) else ""
    logger.error("%s raised %s%s%s", what, type(error).__name__, message, "".join(where))
