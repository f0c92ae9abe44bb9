"""Base class and field types for recipe options."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from data_tools.common.errors import suggest_choice


class Options(BaseModel):
    """An options model that rejects an unknown key and suggests the closest valid one."""

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(
                    f"unknown key '{key}'. {suggest_choice(str(key), cls.model_fields)}"
                )
        return values


class CommandLineText(str):
    """A command-line value. As a path, it is relative to the working directory."""


def resolve_path(path: Any, info: ValidationInfo, base_key: str = "directory") -> Any:
    """Make `path` absolute, relative to the directory under `base_key` in `info.context`."""
    if not isinstance(path, str | Path):
        return path
    directories = {} if isinstance(path, CommandLineText) else info.context or {}
    directory = directories.get(base_key) or directories.get("directory") or Path.cwd()
    return Path(directory, Path(path).expanduser()).resolve()


def resolve_data_path(path: Any, info: ValidationInfo) -> Any:
    """Make `path` absolute, relative to the recipe's `data_folder` if that is set."""
    return resolve_path(path, info, "data_folder")


def wrap_in_list(value: Any) -> Any:
    """Return a list or tuple unchanged, and any other value as a one-element list."""
    return value if isinstance(value, list | tuple) else [value]


ResolvedPath = Annotated[Path, BeforeValidator(lambda path, info: resolve_path(path, info))]
DataFile = Annotated[Path, BeforeValidator(resolve_data_path)]
OneOrMany = BeforeValidator(wrap_in_list)
