"""The exception that is shown to users without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """An error that the user can fix. The message names the location and the remedy."""


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `value`, or else lists `choices`."""
    choices = list(choices)
    if matches := get_close_matches(value.lower(), choices, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {', '.join(choices)}."
