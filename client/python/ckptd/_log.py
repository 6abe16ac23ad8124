"""The package's log, which also reaches a user who has not set up `logging`."""

import logging
import sys

_logger = logging.getLogger("ckptd")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def log(level: int, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, "%s", message)
    elif _logger.isEnabledFor(level) and sys.stderr:  # logging's own fallback would drop INFO.
        sys.stderr.write(f"ckptd: {message}\n")
        sys.stderr.flush()
