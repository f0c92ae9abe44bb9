"""Migrations of stored data. They run in memory, since a checkpoint has a digest of each file."""

from typing import Any

from data_tools.punctuation.marks import MarkSet


def migrate_predictor(entry: dict[str, Any]) -> dict[str, Any] | None:
    """Return the fields of a `PredictorSpec`, or None if `entry` needs a plug-in's code.

    An entry without `pipeline`, as in format 1, has only its objective's options and row layout.
    """
    if "pipeline" in entry:
        return entry
    options = entry["objective"]
    match options["name"]:
        case "match" | "classify" | "prompt":
            fields = _migrate_classifier(options, entry["rows"])
        case "ner":
            kind = "token" if options["tagger"] == "linear" else "crf"
            readout = {"kind": kind, "head": options["head"]}
            fields = {"pipeline": "ner", "readout": readout, "labels": options["tags"]}
        case "punctuation":
            marks = MarkSet.from_definition(options["marks"], options["other_marks"] == "hide")
            fields = {"pipeline": "punctuation", "marks": marks, "labels": marks.labels}
            fields["readout"] = {"kind": "token", "head": options["head"]}
            fields["decoder"] = {"kind": "boost", "boost": options["boost"]}
        case _:
            return None
    return {"truncation": "head"} | entry | fields


def _migrate_classifier(options: dict[str, Any], layout: str) -> dict[str, Any]:
    labels = options["labels"]
    fields = {"pipeline": "classification", "labels": labels}
    fields["ignore_labels"] = options.get("ignore_labels", [])
    if len(labels) == 2:
        fields["positive"] = options["positive"] if options["name"] == "classify" else labels[1]
        fields["decoder"] = {"kind": "threshold", "threshold": options["threshold"]}
    if options["name"] != "prompt":
        kind = "reply_mean" if layout == "dialogue" else options["pooling"]
        return fields | {"readout": {"kind": kind, "head": options["head"]}}
    return fields | {
        "readout": {"kind": "verbalizer", "head": "vocabulary"},
        "template": options["template"],
        "verbalizer": [options["words"][label] for label in labels],
    }
