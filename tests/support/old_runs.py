"""Turning a new run into one of format 1, for cases that no stored fixture has."""

import json


def as_format_1(run, *absent, **changed):
    """Without the fields that are `absent`, and with the `changed` ones where a record has them."""
    header = json.loads((run / "run.json").read_text())
    words = [key.replace("data:", "the data ").rpartition(":")[2] for key in header["identity"]]
    header["identity"] = dict(zip(words, header["identity"].values(), strict=True))
    (run / "run.json").write_text(json.dumps(header | {"format": 1}))
    records, latest = [], {}
    for record in map(json.loads, (run / "journal.jsonl").read_text().splitlines()):
        record["confirms"] = record.pop("purpose", None) == "confirmation"
        if record["kind"] in ("started", "evaluation", "finished"):
            record = latest[record["number"]] = latest.get(record["number"], {}) | record
        if record["kind"] == "finished":
            places = record["evaluations"] if record["is_mean"] else []
            record = record | {"kind": "trial", "evaluations": places}
        records.append(
            {key: changed.get(key, it) for key, it in record.items() if key not in absent}
        )
    (run / "journal.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
