"""The models of a run's trials, from their files and whatever code of the user's is at hand."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify, saying_once
from tpu_magic.evaluation.averaging import MODEL_OBSTACLES, obstacle_to_average
from tpu_magic.evaluation.runner import Setup
from tpu_magic.evaluation.seen_rows import model_obstacle
from tpu_magic.scanning.result.ensembles import averaged
from tpu_magic.scanning.result.live import LiveParts
from tpu_magic.scanning.result.replay import TRAINING, Replay, Stop
from tpu_magic.search.space import Point
from tpu_magic.search.talos_adapter import with_talos_metrics
from tpu_magic.storage import EvaluationRecord, StoredRun, TrialRecord
from tpu_magic.storage.model_files import (
    Definitions,
    compile_settings,
    describe,
    functions_in,
    is_stored_as,
    lambdas_in,
    outline,
    under_stored_names,
)
from tpu_magic.storage.model_loading import ModelFile, UnloadableError

_CURE_FOR_FOLDS = (
    "Use one model that trained on all rows: scan with `refit=True`, which trains only the winner "
    "again, and call `best_model()`. For another trial, leave only its parameters in `params`. "
    "Without `cv` and `repeats`, each trial has one model."
)
_CURE_FOR_TRIALS = "Use one model: `best_model()` gives the winner's."


class Models:
    def __init__(self, run: StoredRun, trials: Sequence[TrialRecord], live: LiveParts) -> None:
        self._run, self._live = run, live
        self._rows = {trial.number: row for row, trial in enumerate(trials)}
        self._found: dict[str, Definitions] = {}  # By replaying, under each file's name.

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
        cure = _CURE_FOR_FOLDS if len(trials) == 1 else _CURE_FOR_TRIALS
        _refuse_average(obstacle_to_average([evaluation for _, evaluation in parts]), cure)
        with saying_once():
            members = [self.of_evaluation(*part, custom_objects, compiled=False) for part in parts]
        # Format 1 may have no `model_obstacle`, and no migration can tell it from the JSON.
        _refuse_average(MODEL_OBSTACLES.get(model_obstacle(members[0]) or ""), cure)
        ensemble = averaged(members, self._live.x)
        file = self._file(parts[0][1])
        # A file with only weights has no settings, and the function has rebuilt that model.
        if not file.config.get("compile_config") and members[0].compiled:
            file.config["compile_config"] = compile_settings(members[0])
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
        if (replay := self.replay(trial, evaluation)) is None:
            return _load(file, known, compiled)
        try:
            if file.is_trusted or file.path.name in self._found:
                return _load(file, known, compiled)
            return file.load(known, compiled=compiled)  # Its loss may be in the function, too.
        except UnloadableError as error:
            refusal = error  # Outside this block, it does not pass for the cause of other errors.
        given = under_stored_names(custom_objects or {}, file.config)
        rebuilding = _Rebuilding(file, replay, known, given, compiled)
        if (model := rebuilding.run()) is None:
            raise refusal
        self._found[file.path.name] = rebuilding.known
        return model

    def replay(self, trial: TrialRecord, evaluation: EvaluationRecord) -> Replay | None:
        live = self._live
        if live.model is None or live.splits is None:
            return None
        point, place = Point(trial.params, trial.keys), evaluation.place
        seed = point.seed(self._run.header.seed, evaluation.purpose, place)
        setup, row = Setup(model=live.model, splits=live.splits), self._rows[trial.number]
        return Replay(setup, trial.params, seed, row, *place, evaluation.split)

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
        return ModelFile(path, parts, trusted=path.name in self._live.written)

    def _definitions(self, file: ModelFile, given: Mapping[str, Any] | None) -> Definitions:
        name = file.path.name
        noted = {**self._live.written.get(name, {}), **self._found.get(name, {})}
        notebook = {**keras.saving.get_custom_objects(), **self._live.definitions}
        known = _needed(file, under_stored_names(notebook, file.config) | noted)
        return known | under_stored_names(given or {}, file.config)


@dataclass
class _Rebuilding:
    """Takes from each model of a replay what a file needs in order to load."""

    file: ModelFile
    replay: Replay
    known: Definitions
    given: Definitions
    compiled: bool
    # Weights that the function's own model shares with the notebook, and their stored values.
    shared: list[tuple[keras.Variable, np.ndarray]] = field(default_factory=list)
    trained: list[Any] = field(default_factory=list)

    def run(self) -> keras.Model | None:
        model = self.replay.until(self._look, TRAINING)
        if not all(np.array_equal(weight.numpy(), stored) for weight, stored in self.shared):
            raise TpuMagicError(
                f"Keras cannot make the model in {self.file.path} from its configuration, and "
                "rebuilding it would overwrite a layer of the notebook's. Give your own layers a "
                "`get_config` and `**kwargs`, or make that layer inside the model function."
            )
        return model

    def _look(self, stop: Stop) -> keras.Model | None:
        model, stored = stop.model, self.file.config
        if not isinstance(model, keras.Model) or (stop.method and model in self.trained):
            return None
        self.trained.append(model)
        if not model.built and type(model).__name__ == stored.get("class_name"):
            with suppress(Exception):  # It may be another model, for inputs of another shape.
                model.build_from_config(stored["build_config"])
                model.built = True
        config, found = describe(model)
        # A lambda has no name, so it counts only in the same place of the same kind of model.
        lambdas, wanted = {name: found.pop(name) for name in lambdas_in(config)}, lambdas_in(stored)
        is_alike = outline(config) == outline(stored) and all(
            is_stored_as(lambdas[name], wanted[name]) for name in lambdas.keys() & wanted.keys()
        )
        if is_alike:
            found |= lambdas
        self.known = _needed(self.file, self.known | found) | self.given
        with suppress(UnloadableError):
            return _load(self.file, self.known, self.compiled)
        if is_alike:
            return self._filled(model)
        if stop.method:
            inform(
                "The stored model needs code that the model function reaches only after a `fit`, "
                "so that `fit` runs again."
            )
        return None

    def _filled(self, model: keras.Model) -> keras.Model:
        self.file.load_weights(model)
        layers = [each for _, each in self.replay.shared() if isinstance(each, keras.Layer)]
        outer = {id(weight) for layer in layers for weight in layer.weights}
        self.shared = [(w, np.array(w.numpy())) for w in model.weights if id(w) in outer]
        return model


def _refuse_average(obstacle: str | None, cure: str) -> None:
    if obstacle:
        raise TpuMagicError(f"These models cannot be averaged, because {obstacle}. {cure}")


def _needed(file: ModelFile, definitions: Definitions) -> Definitions:
    """Keras would let any function called `mse` take the place of the text "mse"."""
    named = functions_in(file.config)
    needed = {name: it for name, it in definitions.items() if isinstance(it, type) or name in named}
    return with_talos_metrics(needed)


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
