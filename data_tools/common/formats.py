"""Input format names and the run directory version. This module has no slow imports."""

from typing import Literal

Format = Literal[
    "text", "csv", "tsv", "xlsx", "parquet", "arrow", "json", "jsonl", "fasttext", "tagged", "xml"
]
EXTENSIONS: dict[str, Format] = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], "json"),
    **dict.fromkeys(["bio", "bmes", "conll", "tagged"], "tagged"),
    "csv": "csv",
    "tsv": "tsv",
    "xlsx": "xlsx",
    "parquet": "parquet",
    "arrow": "arrow",
    "xml": "xml",
}
RUN_FORMAT = 2
