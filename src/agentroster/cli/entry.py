"""What the installed `agentroster` script calls. Every install has the script, but not every one has its libraries."""

from __future__ import annotations

import sys

from agentroster._system.extras import needs_extra


def run() -> None:
    """Run the command, or say in one line what to install."""
    try:
        with needs_extra("cli"):
            import rich  # noqa: F401
            import typer  # noqa: F401
    except ImportError as error:
        print(error, file=sys.stderr)
        sys.exit(2)

    from agentroster.cli.main import main

    main()
