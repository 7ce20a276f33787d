"""Format 1 as format 2, on the JSON and while it is read. No other file knows earlier releases.

Format 1 gained fields from release to release, so here, and only here, an absent field says who
wrote a record. No file is rewritten: a run that goes on gets a line that names the new format, and
its new records follow that line.
"""

import ast
import re
from contextlib import suppress
from typing import Any

from tpu_magic.storage.values import encode

Json = dict[str, Any]
_STOPS = {"The `performance_target`": "performance_target", "An error": "error"}
_OPTIONS = (
    *("the parameters' names", "the seed", "the option val_split", "the epoch to keep"),
    *("the saving of models", "the dtype policy", "the folds"),
)


def migrated_header(header: Json) -> Json:
    """The first two releases filled up last batches, or left the folds' training rows sorted."""
    identity = header.get("identity")
    if isinstance(identity, dict):
        header = header | {"identity": {_part(words): one for words, one in identity.items()}}
    return header | {"is_resumable": header.get("shuffles_folds", False)}


def _part(words: str) -> str:
    """The digests of data and options still hold. All others count as code, which differs."""
    if words.startswith("the data "):
        return "data:" + words.removeprefix("the data ")
    if words == "fresh":
        return "fresh:"
    return f"{'option' if words in _OPTIONS else 'code'}:{words}"


class JournalMigration:
    """Takes a journal's records in their order, as some depend on those before."""

    def __init__(self, identity: dict[str, str]) -> None:
        """`identity` is that of the migrated header."""
        self._val_split = 0.0
        with suppress(ValueError):  # It is "None" beside `cv` or `x_val`.
            self._val_split = float(identity.get("option:the option val_split", ""))
        self._is_divided = bool(self._val_split) or "option:the folds" in identity
        self._folds = 1

    def records_of(self, old: Json) -> list[Json]:
        try:
            match old.get("kind"):
                case "session":
                    return [_session(old)]
                case "state":  # Its digests of code match none of today's.
                    return []
                case "trial":
                    return self._trial(old)
                case "evaluation" | "refit":
                    return [self._evaluation(old)]
                case "confirmation":
                    return [self._confirmation(old)]
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"a field is missing or spoilt ({error})") from None
        return [old]

    def _trial(self, old: Json) -> list[Json]:
        """Without folds and repeats, the trial's record was also that of its only evaluation."""
        places = old.get("evaluations")
        finished = {
            "kind": "finished",
            "evaluations": places or [[0, 0]],
            "is_mean": bool(places),
            "is_pruned": bool(places) and old["status"] == "pruned" and old["error"] is None,
        }
        own = [] if places else [self._evaluation(old)]
        return [old | {"kind": "started"}, *own, old | finished]

    def _evaluation(self, old: Json) -> Json:
        purpose, split = "search", old.get("fold", 0)
        if old["kind"] == "refit":
            purpose, split = "refit", -1  # All rows.
        elif old.get("confirms"):  # Its splits are numbered after the folds, one for each round.
            purpose = "confirmation"
            split = self._folds * (1 + old["repeat"]) + old["fold"] if self._is_divided else 0
        else:
            self._folds = max(self._folds, split + 1)
        new = {"purpose": purpose, "split": split}
        if old.get("train_seconds"):  # The commonest case: one `fit`, which `history` tells.
            new["calls"] = encode([{}, {"epochs": None}])
        if old["status"] == "pruned":  # Both the function and a limit on the size left an `error`.
            is_own = old["error"] is not None and old.get("weight_count") is None
            new["pruned_by"] = "function" if is_own else "pruner"
        return new | old | {"kind": "evaluation"}

    def _confirmation(self, old: Json) -> Json:
        """The second release kept no note of the splits. A splitter is taken to have shuffled."""
        if old.get("splits"):
            return old
        rounds = max(old["evaluations"], default=0)
        share = 1 / self._folds if self._folds > 1 else self._val_split
        splits = list(range(rounds)) if share else [0] * rounds
        return old | {"splits": splits, "overlap": share / (1 - share)}


def _session(old: Json) -> Json:
    kind = re.search(r"\b[CGT]PU\b", old["device"])
    new: Json = {"device_kind": kind and kind[0].lower()}
    for remark in old.get("remarks", ()):
        if remark.endswith(" not run."):
            stops = (stop for start, stop in _STOPS.items() if remark.startswith(start))
            new["stopped_by"] = next(stops, "time_limit")
    if not old.get("distributions"):
        branches = [dict(branch["dict"]) for branch in old.get("branches", ())] or [old["params"]]
        new["distributions"] = encode(list(map(_distributions_in, branches)))
    return old | new


def _distributions_in(branch: Json) -> Json:
    """The first two releases stored one of Optuna's distributions only as its `repr`."""
    found = {}
    for name, stored in branch.items():
        text = stored.get("object", "") if isinstance(stored, dict) else ""
        if re.match(r"(Float|Int|Categorical)Distribution\(", text):
            with suppress(SyntaxError, ValueError, AttributeError):  # It may have been cut short.
                call: Any = ast.parse(text, mode="eval").body
                words = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
                found[name] = list(words["choices"]) if "choices" in words else words
    return found
