"""Everything that is said on stderr or kept in a report passes through here, and loses its credentials."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dgpuread.errors import Error
from dgpuread.io.remote import without_credentials
from dgpuread.ops.display import printable

MASK = "***"
SHORTEST_SECRET = 4  # masking every "1" would hide the message and no secret
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|sig|cookie|connection_string", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"(AWS|AZURE|GOOGLE|FSSPEC)_.*({_SECRET_NAME.pattern})", re.IGNORECASE)
_STRAY_OPTION = re.compile(r"\b(\w*(?:secret|token|password)\w*=)[^\s)]+", re.IGNORECASE)

_secrets: set[str] = set()


def keep_secret(options: Any, secret: bool = False) -> None:
    """Mask from now on whatever these storage options hold under a name that suggests a credential."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            keep_secret(value, secret or bool(_SECRET_NAME.search(name)))
    elif isinstance(options, list):
        for value in options:
            keep_secret(value, secret)
    elif secret and not isinstance(options, bool | None):
        _secrets.add(str(options))


def redacted(text: str) -> str:
    secrets = _secrets | {value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)}
    text = _STRAY_OPTION.sub(rf"\1{MASK}", without_credentials(text))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return text


def one_line(error: BaseException) -> str:
    """The error and its notes, with its type unless it was written for users."""
    text = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        text = f"{error.filename}: {error.strerror}"
    elif not text or not isinstance(error, Error | OSError | ValueError | KeyboardInterrupt):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return " ".join(redacted("; ".join([text, *getattr(error, "__notes__", ())])).split())


def say(text: str) -> None:
    print(f"dgpuread: {printable(redacted(text))}", file=sys.stderr, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """The package's log as plain lines."""
    logger, handler = logging.getLogger("dgpuread"), _Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
