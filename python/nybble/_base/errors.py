from collections.abc import Iterator
from contextlib import contextmanager

from nybble._core import Error, printable


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts a tensor's or a module's name in front of any error."""
    try:
        yield
    except Error as error:
        raise Error(f"{printable(subject)}: {error}") from None


def refuse(reason: str) -> None:
    """For the answer of a `why_...` function, which is empty if there is no obstacle."""
    if reason:
        raise Error(reason)
