from collections.abc import Iterator
from contextlib import contextmanager

from nybble._core import Error


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts a tensor's or a module's name in front of any error."""
    try:
        yield
    except Error as error:
        raise Error(f"{subject}: {error}") from None
