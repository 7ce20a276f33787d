"""`ScanResult`: the tables of a run, its winner, and its models."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import muted, notify
from tpu_magic.common.words import counted
from tpu_magic.evaluation.isolation.snapshots import own_copy
from tpu_magic.explorer import Advice, Explorer
from tpu_magic.scanning.result.live import LiveParts
from tpu_magic.scanning.result.talos_interface import TalosInterface
from tpu_magic.scanning.view import advice_of, with_distributions
from tpu_magic.search.confirmation import nearest_miss, ranking_of
from tpu_magic.search.objective import require_metric, why_unranked
from tpu_magic.search.result_tables import (
    confirmation_table,
    folds_table,
    front_of,
    make_table,
    metric_names,
    parameter_names,
)
from tpu_magic.storage import Ranking, Session, StoredRun, TrialRecord
from tpu_magic.storage.ranking import infer_direction


class ScanResult(TalosInterface):
    """The trials of a run. `scan` and `load` return it, and it displays as the explorer.

    `data` has a row for each trial, and `round_history` the epochs of each. `metric` and
    `direction` ("min" or "max") decide `best_params` and `best_model()`. `path` is the run's
    folder. Talos's `Analyze`, `Predict`, `Evaluate` and `Deploy` accept it.
    """

    def __init__(
        self,
        run: StoredRun,
        session: Session,
        trials: Sequence[TrialRecord],
        explorer: Explorer,
        live: LiveParts,
    ) -> None:
        names = parameter_names(trials, session.params)
        super().__init__(run, trials, names, live)
        self._session, self._explorer, self._ranking = session, explorer, ranking_of(run)
        self.path: Path = run.path
        self.params = session.params
        self.metric = session.metric
        self.direction = session.direction
        self.data = make_table(trials, names)
        self.details = pd.Series(
            {
                "experiment_name": run.header.experiment_name,
                "experiment_id": run.path.name,
                "rounds": len(trials),
                "grid_size": session.grid_size,
                "seed": run.header.seed,
                "device": session.device,
                "backend": session.backend,
                "compile_seconds": sum(trial.compile_seconds for trial in trials),
                "train_seconds": sum(trial.train_seconds for trial in trials),
                **session.details,
            },
            dtype=object,
        )

    @cached_property
    def folds(self) -> pd.DataFrame:
        """A row for each evaluation. `trial` is its trial's row in `data`."""
        return folds_table(self._trials)

    @cached_property
    def confirmation(self) -> pd.DataFrame | None:
        """A row for each finalist of `confirm`, best first. None without `confirm`.

        `low` and `high` bound its mean with 95% confidence. `tied` says that these evaluations
        cannot tell it from the best.
        """
        confirmed = self._ranking.confirmation
        return confirmed and confirmation_table(confirmed, self._trials)

    @cached_property
    def advice(self) -> pd.DataFrame:
        """What to change in the next scan, most pressing first. Empty if nothing stands out."""
        rows = list(self._advice.findings)
        return pd.DataFrame(rows, columns=["kind", "parameter", "message"], dtype=object)

    @property
    def next_params(self) -> Any:
        """A `params` for the next scan that follows the advice."""
        return own_copy(with_distributions(self._advice.next_params, self._session))

    @cached_property
    def _advice(self) -> Advice:
        with muted():  # If it fails, that was said when the explorer was made.
            return advice_of(self._session, self._trials, self._ranking)

    @property
    def best_params(self) -> dict[str, Any]:
        """The parameters of the winner of the confirmation, or else of the best completed trial."""
        return dict(self._contenders()[0].params)

    def best_model(
        self,
        metric: str | None = None,
        asc: bool | None = None,
        saved: bool = False,
        custom_objects: Mapping[str, Any] | None = None,
    ) -> Any:
        """Load the best trial's model. With folds or repeats, it averages that trial's models.

        After `refit`, it is the one model that trained on all rows.

        The arguments are those of Talos. `metric` and `asc` (lower is better) rank by another
        column of `data`. `saved` changes nothing, because models always come from disk. After
        `load`, pass your own layers and functions as `custom_objects`.
        """
        return self._models.final(self._contenders(metric, asc)[0], custom_objects)

    def load_model(self, trial: int, custom_objects: Mapping[str, Any] | None = None) -> Any:
        """Load the model of a row of `data`. With folds or repeats, it averages its models."""
        return self._models.of_trials([self._row(trial)], custom_objects)

    def pareto(self, **directions: str) -> pd.DataFrame:
        """Of the rows of `data` that can win, those that no other beats in all the given columns.

        Name each column's better direction: `pareto(val_loss="min", weight_count="min")`. The rows
        come best first by the first column.
        """
        if not directions or not set(map(str, directions.values())) <= {"min", "max"}:
            raise TpuMagicError(
                f"`pareto` got {directions or 'no columns'}. Give each column 'min' or 'max', as "
                "in `pareto(val_loss='min', weight_count='min')`."
            )
        for column in directions:
            require_metric("pareto", column, list(self.data.select_dtypes("number")))
        signs = [1 if direction == "min" else -1 for direction in directions.values()]
        ranking = self._ranking
        has_scores = any(map(ranking.ranks, self._trials))  # If not, these columns are the scores.
        can_win = [
            (ranking.ranks(trial) if has_scores else trial.status == "completed")
            and not (ranking.broken(trial) or ranking.has_failed_again(trial))
            for trial in self._trials
        ]
        values = self.data.loc[can_win, list(directions)]
        return self.data.loc[front_of(values.astype(float) * signs)]

    def best_models(self, n: int) -> list[Any]:
        """The models of the `n` best trials, best first, each as `load_model` gives it."""
        return [self._models.of_trials([trial]) for trial in self._top(n)]

    def ensemble(self, n: int = 1) -> Any:
        """One Keras model that averages the outputs of all the models of the `n` best trials.

        It is compiled like the best one.
        """
        return self._models.of_trials(self._top(n))

    def out_of_fold(self, trial: int | None = None) -> Any:
        """Each row's prediction by the model that did not train on it, in the order of `x`.

        `trial` is a row of `data`, and by default the best. Repeats are averaged, and a row that
        no fold validated on is NaN.
        """
        if (splits := self._live.splits) is None:
            raise TpuMagicError(
                "`out_of_fold` needs the scan's data, which a run does not store. Run the scan's "
                "cell again: it reuses every trial, and its result has the data."
            )
        if not splits.folds:
            raise TpuMagicError(
                "This scan did not divide `x`, so every row was trained on. Scan with `cv=5`, on "
                "arrays and without `x_val`."
            )
        record = self._contenders()[0] if trial is None else self._row(trial)
        if record.status != "completed":
            raise TpuMagicError(
                f"Trial {trial} has the status {record.status!r}, so it lacks finished models. "
                "Pass one that is 'completed'."
            )
        models = self._models  # Picks the backend.
        from tpu_magic.scanning.result.out_of_fold import predict_out_of_fold

        return predict_out_of_fold(models, splits, record)

    @property
    def selection(self) -> pd.DataFrame:
        """The rows of `data` that are selected in the explorer, or all if nothing is selected."""
        if (positions := self._explorer.selected()) is None:
            return self.data.copy()
        return self.data.loc[self.data.index.isin(positions)]

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one file that needs no kernel and no network."""
        self._explorer.to_html(path)

    def _contenders(self, metric: str | None = None, asc: bool | None = None) -> list[TrialRecord]:
        """The trials that can win, best first. By the scan's own objective, finalists lead."""
        metric = metric or self.metric
        is_as_scanned = metric == self.metric and asc is None
        if is_as_scanned and (cause := why_unranked(self._trials, self._ranking)):
            raise TpuMagicError(cause)
        scored = self._scored_by(metric)
        direction = self.direction if metric == self.metric else infer_direction(metric)
        if asc is not None:
            direction = "min" if asc else "max"
        if direction is None:
            raise TpuMagicError(
                f"The direction of {metric!r} is unknown. Pass `direction=` to `scan`, or to "
                "`best_model` pass `asc=True` if lower is better and `asc=False` if higher is."
            )
        ranking = self._ranking
        if (metric, direction) != (ranking.metric, ranking.direction):
            ranking = Ranking(metric, direction, None, ranking.constraints)
        originals = {trial.number: trial for trial in self._trials}
        if contenders := [originals[trial.number] for trial in ranking.contenders(scored)]:
            return contenders
        raise TpuMagicError(
            nearest_miss(self._trials, self._ranking)
            or f"No trial in {self.path} has completed with a finite {metric!r}. "
            "See the `status` and `error` columns of `data`."
        )

    def _scored_by(self, name: str) -> Sequence[TrialRecord]:
        """The trials, with a column of `data` as their metric if they have none of that name."""
        reported = metric_names(self._trials)
        if name not in reported and name in self.data.select_dtypes("number"):
            column = self.data[name].dropna()  # Such as one that `evaluate_models` added.
            rows = ((self._trials[row], value) for row, value in column.items())
            return [replace(trial, metrics=trial.metrics | {name: value}) for trial, value in rows]
        if reported:
            require_metric("metric", name, reported)
        return self._trials

    def _top(self, n: int) -> list[TrialRecord]:
        n = positive_integer("n", n)
        trials = self._contenders()[:n]
        if len(trials) < n:
            found = counted(len(trials), "completed trial")
            notify(f"`n` is {n}, and the scan has only {found} that can win.")
        return trials

    def _row(self, row: Any) -> TrialRecord:
        if not isinstance(row, Integral) or not 0 <= int(row) < len(self._trials):
            raise TpuMagicError(
                f"`trial` is {row!r}. Pass a row of `data`, from 0 to {len(self._trials) - 1}."
            )
        return self._trials[int(row)]

    def _ipython_display_(self) -> None:
        self._explorer.show()

    def __repr__(self) -> str:
        return self._explorer.mimebundle()["text/plain"]


def require_switch(option: str, value: Any) -> bool:
    """The text "False" is true to Python."""
    if not isinstance(value, Integral | np.bool_):
        raise TpuMagicError(f"`{option}` is {value!r}. Pass True or False.")
    return bool(value)
