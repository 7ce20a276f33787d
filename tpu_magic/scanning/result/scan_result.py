"""`ScanResult`: a run's tables, its winner and its models, for the user and for Talos."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from tpu_magic.backends import choose_backend
from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, muted, notify
from tpu_magic.data.arrays import is_stream
from tpu_magic.evaluation.runner import Setup
from tpu_magic.evaluation.snapshots import own_copy
from tpu_magic.explorer import Advice, Explorer
from tpu_magic.scanning.keeping import has_models
from tpu_magic.scanning.result.talos_interface import OnDemand, TalosBackend, Winner
from tpu_magic.scanning.view import advice_of, with_distributions
from tpu_magic.search import result_tables as tables
from tpu_magic.search.confirmation import nearest_miss, ranking_of
from tpu_magic.search.objective import require_metric, why_unranked
from tpu_magic.storage import Ranking, Session, StoredRun, TrialRecord
from tpu_magic.storage.ranking import infer_direction
from tpu_magic.upstream.talos_internals import calling_chooser, learning_entropy, winner_sought

if TYPE_CHECKING:
    from tpu_magic.scanning.result.models import Models


class ScanResult:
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
        setup: Setup | None = None,
        definitions: Mapping[str, Any] = {},
        written: Mapping[str, Mapping[str, Any]] = {},
    ) -> None:
        """Only the process that ran the scan has the last three, which `Models` describes."""
        self._run, self._session, self._trials, self._explorer = run, session, trials, explorer
        self._setup, self._definitions, self._written = setup, definitions, written
        self._ranking, names = ranking_of(run), tables.parameter_names(trials, session.params)
        self.path: Path = run.path
        self.params = session.params
        self.metric = session.metric
        self.direction = session.direction
        self.data = tables.make_table(trials, names)
        self.round_history = [trial.history for trial in trials]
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
        # What Talos's commands read.
        self.run_dir, self.x, self.y = run.path, None, None
        if setup and not is_stream(setup.splits.data.x):
            self.x, self.y = setup.splits.data.x, setup.splits.data.y
        self.parameter_columns = tables.parameter_columns(trials, names)
        self.models = OnDemand(len(trials), self._model_for_talos)
        self.artifacts = OnDemand(len(trials), self._artifact)

    @cached_property
    def folds(self) -> pd.DataFrame:
        """A row for each evaluation. `trial` is its trial's row in `data`."""
        return tables.folds_table(self._trials)

    @cached_property
    def confirmation(self) -> pd.DataFrame | None:
        """A row for each finalist of `confirm`, best first. None without `confirm`.

        `low` and `high` bound its mean with 95% confidence. `tied` says that these evaluations
        cannot tell it from the best.
        """
        confirmed = self._ranking.confirmation
        return confirmed and tables.confirmation_table(confirmed, self._trials)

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
        return self.data.loc[tables.front_of(values.astype(float) * signs)]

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
        if self._setup is None:
            raise TpuMagicError(
                "`out_of_fold` needs the scan's data, which a run does not store. Run the scan's "
                "cell again: it reuses every trial, and its result has the data."
            )
        if not self._setup.splits.folds:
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

        return predict_out_of_fold(models, self._setup, record)

    @property
    def selection(self) -> pd.DataFrame:
        """The rows of `data` that are selected in the explorer, or all if nothing is selected."""
        if (positions := self._explorer.selected()) is None:
            return self.data.copy()
        return self.data.loc[self.data.index.isin(positions)]

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one file that needs no kernel and no network."""
        self._explorer.to_html(path)

    @cached_property
    def _models(self) -> "Models":
        choose_backend()  # Before Keras is imported, which reading the tables does not need.
        from tpu_magic.scanning.result.models import Models

        return Models(self._run, self._trials, self._setup, self._definitions, self._written)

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
        if contenders := ranking.contenders(scored):
            return contenders
        raise TpuMagicError(
            nearest_miss(self._trials, self._ranking)
            or f"No trial in {self.path} has completed with a finite {metric!r}. "
            "See the `status` and `error` columns of `data`."
        )

    def _scored_by(self, name: str) -> Sequence[TrialRecord]:
        """The trials, with a column of `data` as their metric if they have none of that name."""
        reported = tables.metric_names(self._trials)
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

    # The rest stands in for a `talos.Scan`.

    @property
    def data(self) -> pd.DataFrame:
        """A row for each trial.

        Talos's commands choose trials by sorting it, and offer no other way in. So it answers
        them from the ranking, and is a plain frame for everyone else.
        """
        if sought := winner_sought():
            winner = pd.Index([Winner(self._ranked_rows(*sought)[0])], dtype=object)
            return pd.DataFrame({sought[0]: 0.0}, winner)
        return self._data

    @data.setter
    def data(self, table: pd.DataFrame) -> None:
        def sort_values(*args: Any, **kwargs: Any) -> Any:
            if not (chooser := calling_chooser()):
                return pd.DataFrame.sort_values(table, *args, **kwargs)
            rows = self._ranked_rows(args[0], kwargs["ascending"])
            return table.loc[self._with_models(rows) if chooser == "evaluate_models" else rows]

        object.__setattr__(table, "sort_values", sort_values)  # No copy or pickle takes it along.
        self._data = table

    @property
    def saved_models(self) -> Sequence[str | None]:
        """Each trial's model as JSON, or None if it has none. An item is read when it is used."""
        return self._of_each_model(lambda model: model.to_json())

    @property
    def saved_weights(self) -> Sequence[list[Any] | None]:
        """Each trial's weights, or None if it has none. An item is read when it is used."""
        return self._of_each_model(lambda model: model.get_weights())

    @cached_property
    def learning_entropy(self) -> pd.DataFrame:
        """For each trial and metric, Talos's measure of how its epochs vary."""
        return pd.DataFrame([learning_entropy(history) for history in self.round_history])

    @cached_property
    def round_times(self) -> pd.DataFrame:
        """Each trial's `start` and `end` in UTC, where they were stored, and its `duration`."""
        rows = [(_start_of(trial), trial.ended, trial.duration) for trial in self._trials]
        return pd.DataFrame(rows, columns=["start", "end", "duration"])

    def evaluate_models(self, x_val: Any, y_val: Any, task: str, *args: Any, **kwargs: Any) -> None:
        """Score the best models on parts of held-out data, and add the scores to `data`.

        The arguments are those of Talos. Trials that cannot win, or have no model, are passed over.
        """
        from talos.commands.evaluate import evaluate_models

        evaluate_models(self, x_val, y_val, task, *args, **kwargs)

    def _ranked_rows(self, metric: str, asc: bool) -> list[int]:
        """`asc=False` is Talos's default, also for a loss, and counts only if nothing else can."""
        is_said = asc or (metric != self.metric and infer_direction(metric) is None)
        rows = {trial.number: row for row, trial in enumerate(self._trials)}
        ranked = (rows[each.number] for each in self._contenders(metric, asc if is_said else None))
        if shown := [row for row in ranked if row in self._data.index]:
            return shown
        raise TpuMagicError("No trial that can win is left in `data`. Keep more of its rows.")

    def _with_models(self, rows: list[int]) -> list[int]:
        if rows := [row for row in rows if has_models(self._run, self._trials[row])]:
            return rows
        raise TpuMagicError(
            "No trial has a model to evaluate. Scan with `save_weights=True`, and return "
            "`history, model` from the model function."
        )

    def _of_each_model(self, take: Callable[[Any], Any]) -> Sequence[Any]:
        def item(row: int) -> Any:
            trial = self._trials[row]
            return take(self._models.of_trials([trial])) if has_models(self._run, trial) else None

        return OnDemand(len(self._trials), item)

    def _model_for_talos(self, row: int) -> Any:
        """Talos looks here first. Given None, it loads the artifact with its `custom_objects`."""
        if self._artifact(row) is None:
            return self._load(row)  # Says why there is none.
        with suppress(TpuMagicError):
            return self._load(row)
        return None

    def _artifact(self, row: int) -> dict[str, Any] | None:
        paths = [self._run.model_path(each) for each in self._trials[row].evaluations]
        if None in paths:
            return None
        backend = TalosBackend("keras")
        backend.load = lambda artifact, objects=None, factory=None: self._load(row, objects)
        if len(paths) == 1:
            return {"backend": backend, "path": str(paths[0])}
        return {"backend": backend, "paths": list(map(str, paths))}

    def _load(self, row: int, custom_objects: Mapping[str, Any] | None = None) -> Any:
        if isinstance(row, Winner):
            return self._models.final(self._trials[row], custom_objects)
        return self._models.of_trials([self._trials[row]], custom_objects)


def _start_of(trial: TrialRecord) -> str | None:
    if trial.ended is None:
        return None
    return (datetime.fromisoformat(trial.ended) - timedelta(seconds=trial.duration)).isoformat()
