"""The models of a run's trials, from their files and whatever code of the user's is at hand."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import keras

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify, saying_once
from tpu_magic.data.weights import weight_digest
from tpu_magic.evaluation.averaging import MODEL_OBSTACLES, obstacle_to_average
from tpu_magic.evaluation.runner import Setup
from tpu_magic.evaluation.seen_rows import model_obstacle
from tpu_magic.scanning.result.ensembles import averaged, refusal_to_average
from tpu_magic.scanning.result.replay import TRAINING, Replay, Stop
from tpu_magic.search.space import Point
from tpu_magic.search.talos_adapter import with_talos_metrics
from tpu_magic.storage import EvaluationRecord, StoredRun, TrialRecord, model_files
from tpu_magic.storage.model_files import Definitions, under_stored_names
from tpu_magic.storage.model_loading import ModelFile, UnloadableError


class Models:
    """Loads models. Only the process that ran the scan has its `setup`, and the user's code.

    `definitions` are the classes and functions that the model function reads. `written` has those
    in each model that this process wrote, by its file's name.
    """

    def __init__(
        self,
        run: StoredRun,
        trials: Sequence[TrialRecord],
        setup: Setup | None,
        definitions: Mapping[str, Any],
        written: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self._run, self._setup, self._notebook, self._written = run, setup, definitions, written
        self._rows = {trial.number: row for row, trial in enumerate(trials)}
        self._noted = dict(written)  # With what replays have found.

    def final(
        self, winner: TrialRecord, custom_objects: Mapping[str, Any] | None = None
    ) -> keras.Model:
        """The winner's refit, if it was given one. No other model stands in for that."""
        refit = self._run.refit_of(winner)
        if refit is None:
            return self.of_trials([winner], custom_objects)
        if refit.status != "completed":
            raise TpuMagicError(
                f"The winner's refit {refit.status}, so no model has trained on all rows: "
                f"{refit.error}\nMend that and run the scan's cell again, or take the search's "
                f"own model with `load_model({self._rows[winner.number]})`."
            )
        return self.of_evaluation(winner, refit, custom_objects)

    def of_trials(
        self, trials: Sequence[TrialRecord], custom_objects: Mapping[str, Any] | None = None
    ) -> keras.Model:
        """The one model that the trials have, or else a model that averages all of theirs."""
        parts = [(trial, each) for trial in trials for each in trial.evaluations]
        if len(parts) == 1:
            return self.of_evaluation(*parts[0], custom_objects)
        if obstacle := obstacle_to_average([evaluation for _, evaluation in parts]):
            raise refusal_to_average(obstacle)
        with saying_once():
            members = [self.of_evaluation(*part, custom_objects, compiled=False) for part in parts]
        # Format 1 may have no `model_obstacle`, and no migration can tell it from the JSON.
        if obstacle := model_obstacle(members[0]):
            raise refusal_to_average(MODEL_OBSTACLES[obstacle])
        ensemble = averaged(members, self._setup and self._setup.splits.data.x)
        file = self._file(parts[0][1])
        # A file with only weights has no settings, and the function has rebuilt that model.
        if not file.config.get("compile_config") and members[0].compiled:
            file.config["compile_config"] = model_files.compile_settings(members[0])
        try:
            file.compile(ensemble, self._definitions(file, custom_objects))
        except UnloadableError as error:
            _say_not_compiled(error)
        return ensemble

    def of_evaluation(
        self,
        trial: TrialRecord,
        evaluation: EvaluationRecord,
        custom_objects: Mapping[str, Any] | None = None,
        *,
        compiled: bool = True,
    ) -> keras.Model:
        file = self._file(evaluation)
        known = self._definitions(file, custom_objects)
        try:
            if self._setup is None or file.path.name in self._noted:
                return _load(file, known, compiled)
            return file.load(known, compiled=compiled)  # Its loss may be in the function, too.
        except UnloadableError as error:
            refusal = error  # Outside this block, it does not pass for the cause of other errors.
        replay = self._setup and self.replay(self._setup, trial, evaluation)
        if not replay or (model := self._rebuilt(file, replay, custom_objects, compiled)) is None:
            raise refusal
        return model

    def replay(self, setup: Setup, trial: TrialRecord, evaluation: EvaluationRecord) -> Replay:
        point, place = Point(trial.params, trial.keys), evaluation.place
        seed = point.seed(self._run.header.seed, evaluation.purpose, place)
        return Replay(setup, trial.params, seed, self._rows[trial.number], *place, evaluation.split)

    def _rebuilt(
        self, file: ModelFile, replay: Replay, given: Mapping[str, Any] | None, compiled: bool
    ) -> keras.Model | None:
        """Take from each model of a replay what the file needs in order to load."""
        found = dict(self._noted.get(file.path.name, {}))
        seen: list[keras.Model] = []
        filled: list[str] = []  # The digests of the weights that the function's own model got.

        def look(stop: Stop) -> keras.Model | None:
            model = stop.model
            if not isinstance(model, keras.Model) or (stop.method and model in seen):
                return None
            seen.append(model)
            definitions, is_alike = model_files.compare(model, file.config)
            found.update(definitions)
            with suppress(UnloadableError):
                return _load(file, self._definitions(file, given, found), compiled)
            if is_alike:
                file.load_weights(model)
                filled.extend(map(weight_digest, model.weights))
                return model
            if stop.method:
                inform(
                    "The stored model needs code that the model function reaches only after a "
                    "`fit`, so that `fit` runs again."
                )
            return None

        if (model := replay.until(look, TRAINING)) is None:
            return None
        # At its end, the replay has put the notebook's layers back as they were.
        if filled and filled != list(map(weight_digest, model.weights)):
            raise TpuMagicError(
                f"Keras cannot make the model in {file.path} from its configuration, and "
                "rebuilding it would overwrite a layer of the notebook's. Give your own layers a "
                "`get_config` and `**kwargs`, or make that layer inside the model function."
            )
        self._noted[file.path.name] = found
        return model

    def _file(self, evaluation: EvaluationRecord) -> ModelFile:
        path = self._run.model_path(evaluation)
        if path is None and evaluation.status in ("failed", "diverged"):
            raise TpuMagicError(
                f"This trial {evaluation.status}, so it has no model. Ask only for those whose "
                "`status` is 'completed', such as with a smaller `n_models`."
            )
        if path is None:
            raise TpuMagicError(
                "This trial's model was not saved. Scan with `save_weights=True`, and return "
                f"`history, model` from the model function. {' '.join(evaluation.notices)}".strip()
            )
        if path.name in self._run.removed_models:
            kept = self._run.removed_models[path.name]
            raise TpuMagicError(
                f"This trial's model was removed, because `keep_models={kept}` keeps only those "
                "of the best trials. Its scores are kept. To train it again, run the scan with a "
                "`keep_models` that includes it."
            )
        parts = [path.with_name(name) for name in evaluation.model_parts]
        return ModelFile(path, parts, trusted=path.name in self._written)

    def _definitions(
        self, file: ModelFile, given: Mapping[str, Any] | None, found: Definitions | None = None
    ) -> Definitions:
        notebook = {**keras.saving.get_custom_objects(), **self._notebook}
        known = under_stored_names(notebook, file.config)
        known.update(found or self._noted.get(file.path.name, {}))
        # Keras would let any function called `mse` take the place of the text "mse".
        named = model_files.functions_in(file.config)
        needed = {name: it for name, it in known.items() if isinstance(it, type) or name in named}
        return with_talos_metrics(needed) | under_stored_names(given or {}, file.config)


def _load(file: ModelFile, definitions: Definitions, compiled: bool) -> keras.Model:
    """A loss or a metric that does not load is no reason to go without the predictions."""
    try:
        return file.load(definitions, compiled=compiled)
    except UnloadableError as error:
        if not compiled:
            raise
        model = file.load(definitions, compiled=False)
        _say_not_compiled(error)
        return model


def _say_not_compiled(error: UnloadableError) -> None:
    notify(
        "The model predicts, but needs `compile` before `evaluate` or `fit`, because its loss or a "
        f"metric does not load: {error.cause[:200]}"
    )
