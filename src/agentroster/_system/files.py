"""Writing a file so that a crash leaves the old one whole."""

import os
from pathlib import Path


def write_whole(file: Path, data: bytes) -> None:
    partial = file.with_name(f".{file.name}.{os.urandom(4).hex()}")
    try:
        partial.write_bytes(data)
        partial.replace(file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None
    finally:
        partial.unlink(missing_ok=True)
