from collections.abc import Callable

from .words import count


def factory(unit: str = "words") -> Callable[[str], str]:
    return lambda text: f"{count(text)} {unit}"
