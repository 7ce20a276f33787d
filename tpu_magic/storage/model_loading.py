"""A `.keras` file back to a model."""

import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import keras

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.common.patching import patched
from tpu_magic.storage import model_files, model_parts
from tpu_magic.storage.model_files import WEIGHTS_ONLY, lambdas_in, with_lambdas_by_name
from tpu_magic.storage.model_parts import CONFIG, WEIGHTS, Config
from tpu_magic.upstream.keras_saving import without_importing_tensorflow

_RUN_AGAIN = "Run the scan's cell again: it reuses the trials, and its result has your code."


class UnloadableError(TpuMagicError):
    """The file is there, and more of the user's code might make a model of it."""

    def __init__(self, path: Path, cause: str, cure: str) -> None:
        super().__init__(f"The model in {path} does not load: {cause[:300]}\n{cure}")
        self.cause = cause


class ModelFile:
    """The model at `path`, or in its `parts` if it has any: its own, then the frozen weights.

    A `trusted` file was written by this process, so Keras's safe mode need not guard it.
    """

    def __init__(self, path: Path, parts: Sequence[Path] = (), *, trusted: bool = False) -> None:
        self.path, self.is_trusted = path, trusted
        self._parts = parts or [path]
        with model_parts.reading_model_file(self._parts[0]):
            with zipfile.ZipFile(self._parts[0]) as archive:
                self.config: Config = dict(json.loads(archive.read(CONFIG)))
                self._saved_by = str(json.loads(archive.read("metadata.json"))["keras_version"])
                content = archive.read(WEIGHTS)  # Whole, as only that checks every byte.
            with h5py.File(io.BytesIO(content)) as weights:
                self._notes = model_parts.notes_in(weights)
                adapted = self._notes.get("lora", ())
                self._adapters = {at: model_parts.adapters_in(weights, at) for at in adapted}

    def load(self, definitions: Mapping[str, Any], *, compiled: bool = True) -> keras.Model:
        """The lambdas among `definitions` take the place of the stored ones, which lack globals."""
        if WEIGHTS_ONLY in (self.config.get("config") or ()):
            raise UnloadableError(self._parts[0], "only its weights could be stored.", _RUN_AGAIN)
        config = with_lambdas_by_name(self.config, definitions)
        is_safe = not self.is_trusted or bool(lambdas_in(config))
        with self._loading(), self._whole(config) as path:
            for name in model_files.namesakes_in(config, compiled=compiled):
                if not keras.saving.get_registered_object(name, definitions):
                    raise TypeError(f"Could not locate class {name!r}, which is not Keras's own.")
            if not self._notes and not str(config.get("module")).startswith("keras_hub."):
                return keras.saving.load_model(path, dict(definitions), compiled, is_safe)
            model = keras.saving.load_model(path, dict(definitions), False, is_safe)
            # An optimizer has variables for the weights that train, so it comes after the freezing.
            layers = model_files.freeze_as_noted(model, self._notes)
            if compiled and self.config.get("compile_config"):
                self.compile(model, definitions)
                _load_weights(model, path)
            self._load_adapters(layers)
            return model

    def load_weights(self, model: keras.Model) -> None:
        with self._loading(), self._whole(self.config) as path:
            layers = model_files.freeze_as_noted(model, self._notes)
            _load_weights(model, path)
            self._load_adapters(layers)

    def compile(self, model: keras.Model, definitions: Mapping[str, Any]) -> None:
        """Give another model this one's loss, metrics and optimizer settings."""
        config = with_lambdas_by_name(self.config, lambdas_in(self.config))
        if not (settings := config.get("compile_config")):
            return
        with self._loading(), keras.saving.custom_object_scope(definitions):
            # Keras would leave a KerasHub task with its default loss, as it has its own `compile`.
            is_task = str(type(model).compile.__module__).startswith("keras_hub.")
            if is_task or settings.get("optimizer") is None:
                model.compile(**keras.saving.deserialize_keras_object(settings))
                if model.optimizer is not None:
                    model.optimizer.build(model.trainable_variables)
            else:
                model.compile_from_config(settings)

    def _load_adapters(self, layers: Mapping[str, Any]) -> None:
        for path, values in self._adapters.items():
            for variable, value in zip(model_files.adapters_of(layers[path]), values, strict=True):
                variable.assign(value)

    @contextmanager
    def _whole(self, config: Config) -> Iterator[Path]:
        """A file that Keras can read, with that configuration."""
        if self._parts == [self.path] and lambdas_in(config) == lambdas_in(self.config):
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
            path = Path(folder, self.path.name)
            model_parts.write_joined(self._parts, path, config)
            yield path

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """The surroundings of each call that makes Keras read the file, with a cure for errors."""
        try:
            with ExitStack() as stack, without_importing_tensorflow(), warnings.catch_warnings():
                # A model that has not trained has no optimizer variables to fill.
                warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
                if keras.backend.backend() == "jax":
                    from tpu_magic.backends.attention import correct_attention

                    stack.enter_context(correct_attention())
                yield
        except TpuMagicError:
            raise
        except Exception as error:  # Keras, h5py and the user's own layers each have theirs.
            cause = first_cause(error)
            raise UnloadableError(self._parts[0], cause, self._cure(f"{error} {cause}")) from error

    def _cure(self, message: str) -> str:
        if "safe_mode" in message:
            call = f"keras.saving.load_model({str(self.path)!r}, safe_mode=False)"
            trust = f" If you trust it, `{call}` works too." if self.path.exists() else ""
            return _RUN_AGAIN + trust
        cure = "The file may be damaged, or a layer's `get_config` may be incomplete."
        if "Could not locate" in message or "Could not interpret" in message:
            cure = "Pass your own layers and functions: `best_model(custom_objects={'Own': Own})`."
        if self._saved_by == keras.__version__:
            return cure
        return (
            f"Keras {self._saved_by} saved it, and this is Keras {keras.__version__}. To load it "
            f"with the same, run `pip install keras=={self._saved_by}` and restart. {cure}"
        )


def _load_weights(model: keras.Model, path: Path) -> None:
    # One that has only a `train_step`, as a VAE does, never counts as built.
    with patched(model, "built", True):
        model.load_weights(path)
