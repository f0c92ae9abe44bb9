"""Messages and progress go to stderr; stdout is for results."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console

from data_tools.common.errors import UserError


def is_main_process() -> bool:
    """Return whether this process has rank 0, or runs alone."""
    return os.environ.get("RANK", "0") == "0"


def is_launched_by_accelerate() -> bool:
    """Return whether `accelerate launch` started this process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ


def _launcher_has_terminal() -> bool:
    """`accelerate launch` relays stderr through a pipe, which would hide the progress bar."""
    launcher_stderr = Path(f"/proc/{os.getppid()}/fd/2")
    return is_launched_by_accelerate() and os.path.realpath(launcher_stderr).startswith("/dev/pts/")


console = Console(
    stderr=True,
    force_terminal=_launcher_has_terminal() or None,
    highlight=False,
    markup=False,
    emoji=False,
    soft_wrap=True,
)


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(
            record.getMessage(), style="yellow" if record.levelno > logging.INFO else None
        )


def configure_logging() -> None:
    """Send the logs of dapt to stderr. Other processes than the main one log only errors."""
    for name in ("dapt", "data_tools"):
        logger = logging.getLogger(name)
        if not logger.handlers:
            logger.addHandler(_ConsoleHandler())
            logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
            logger.propagate = False


@contextmanager
def report_user_errors() -> Iterator[None]:
    """Exit on a `UserError`, an `OSError` or a missing package, without a traceback."""
    configure_logging()
    try:
        yield
    except ModuleNotFoundError as error:  # As in the runtime distribution.
        package = str(error.name).partition(".")[0]
        console.print(f"Error: This needs {package}, which is not installed.", style="red")
        sys.exit(1)
    except (UserError, OSError) as error:
        if not is_main_process():
            time.sleep(5)  # If the main process has the same error, the launcher ends this one.
        console.print(f"Error: {error}", style="red")
        sys.exit(1)
