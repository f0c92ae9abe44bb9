"""`task.json`: the predictor of an ONNX export, and the description of its graphs."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from data_tools.common.errors import UserError

EXPORT_FORMAT = 2
TASK_FILE, GRAPH_FILE = "task.json", "model.onnx"
PADDED_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
PACKED_INPUTS = ["input_ids", "token_type_ids", "position_ids", "row_ids", "output_indices"]
"""The names are those of `PackedBatch`."""


class Transitions(BaseModel):
    """A CRF's (tags, tags) scores from one tag to the next, and its (tags,) scores at the ends."""

    between: list[list[float]]
    start: list[float]
    end: list[float]


class ExportInfo(BaseModel):
    """The key `export` of `task.json`. The defaults describe format 1, which has no such key.

    Attributes:
        graphs: One file, or one for each member of an ensemble.
        packed: Whether the inputs are `PACKED_INPUTS`, instead of `PADDED_INPUTS`.
        source_digest: The `compute_model_digest` of the exported model.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = 1
    task: str = "main"
    graphs: list[Annotated[str, Field(pattern=r"^[\w-]+\.onnx$")]] = [GRAPH_FILE]
    packed: bool = False
    source_digest: str | None = None
    transitions: Transitions | None = None


def is_export(directory: Path) -> bool:
    """Return whether `directory` is an ONNX export."""
    return (directory / TASK_FILE).exists() and any(directory.glob("*.onnx"))


def read_export(directory: Path) -> tuple[ExportInfo, dict[str, Any]]:
    """Return the description of the graphs, and the stored fields of the predictor."""
    try:
        entry = dict(json.loads((directory / TASK_FILE).read_bytes()))
        info = dict(entry.pop("export", {}))
        if (version := info.get("format", 1)) > EXPORT_FORMAT:
            raise UserError(f"{directory} has export format {version}. Upgrade dapt to read it.")
        return ExportInfo(**info), entry
    except (ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{directory / TASK_FILE} is corrupt ({reason}). Copy it again.") from None
