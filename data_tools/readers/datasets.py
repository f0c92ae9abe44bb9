"""Data that is not a file yet: hub datasets, tables in memory, and stdin. Each becomes files."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from data_tools.common.errors import UserError, suggest_choice
from data_tools.common.files import compute_file_digest

BATCH_ROWS = 10_000
STATE_FILE, SPLITS_FILE = "state.json", "dataset_dict.json"


def is_table_object(value: Any) -> bool:
    """Return whether `value` is a DataFrame, a `Dataset` or an `IterableDataset`."""
    return hasattr(value, "itertuples") or hasattr(value, "with_format")


@cache
def list_dataset_files(name: str, split: str | None) -> list[Path]:
    """Return the Arrow files of a `save_to_disk` directory, or of a hub dataset once downloaded."""
    directory = Path(name)
    if (directory / SPLITS_FILE).exists():
        splits = json.loads((directory / SPLITS_FILE).read_bytes())["splits"]
        if (split := split or "train") not in splits:
            raise UserError(f"{name} has no split '{split}'. {suggest_choice(split, splits)}")
        return list_saved_files(directory / split)
    if directory.is_absolute():
        if split or not (directory / STATE_FILE).exists():
            raise UserError(f"{name} is not a saved dataset{' with splits' * bool(split)}.")
        return list_saved_files(directory)
    import datasets

    if split and not split.replace("_", "").replace(".", "").isalnum():
        raise UserError(f"split '{split}' is not a name. Save a slice with save_to_disk first.")
    try:
        dataset = datasets.load_dataset(name, split=split or "train")
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The dataset '{name}' cannot be loaded ({reason}).") from None
    return [Path(entry["filename"]) for entry in dataset.cache_files]


def list_saved_files(directory: Path) -> list[Path]:
    """Return the shards of a saved `Dataset`, without the cache files of `map` beside them."""
    entries = json.loads((directory / STATE_FILE).read_bytes())["_data_files"]
    return [directory / Path(entry["filename"]).name for entry in entries]


def store_table(table: Any, cache_directory: Path) -> Path:
    """Write an object for which `is_table_object` holds to an Arrow file, a batch at a time."""
    import pyarrow

    def iterate_batches() -> Iterator[Any]:
        if isinstance(table, dict):
            raise UserError(f"The dataset has the splits {', '.join(table)}. Pass one of them.")
        if hasattr(table, "itertuples"):
            names = [str(name) for name in table.columns]
            yield pyarrow.Table.from_pandas(table.set_axis(names, axis=1), preserve_index=False)
        else:  # The schema's metadata has the names of the labels.
            schema = table.features and table.features.arrow_schema
            for batch in table.with_format("arrow").iter(BATCH_ROWS):
                yield batch.replace_schema_metadata(schema.metadata) if schema else batch

    def write_batches(file: IO[bytes]) -> None:
        writer = None
        for batch in iterate_batches():
            writer = writer or pyarrow.ipc.new_stream(file, batch.schema)
            writer.write_table(batch)
        if writer is None:
            raise UserError("The dataset is empty.")
        writer.close()

    try:
        return _store_file(write_batches, cache_directory, "table.arrow")
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"The table has a column of mixed types ({error}). Convert it.") from None


@cache
def store_stdin(cache_directory: Path) -> Path:
    """Copy stdin once, since training reads its data several times."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("Several processes cannot share stdin. Save the data to a file.")
    return _store_file(lambda f: shutil.copyfileobj(sys.stdin.buffer, f), cache_directory, "stdin")


def _store_file(write: Callable[[IO[bytes]], None], cache_directory: Path, name: str) -> Path:
    """The path follows from the content, so that the same data resumes its run."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_directory) as directory:
        with (path := Path(directory, name)).open("wb") as file:
            write(file)
        target = cache_directory / f"input-{compute_file_digest(path)}" / name
        target.parent.mkdir(0o700, exist_ok=True)
        return path.replace(target)
