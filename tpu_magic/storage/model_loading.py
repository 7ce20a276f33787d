"""A `.keras` file back to a model."""

import copy
import json
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.storage.model_configs import WEIGHTS_ONLY, Config, lambdas_in, refer_by_name
from tpu_magic.upstream.keras_saving import without_importing_tensorflow

_CONFIG = "config.json"


class UnloadableError(TpuMagicError):
    """The file is there, and more of the user's code might make a model of it."""

    def __init__(self, path: Path, cause: str, cure: str) -> None:
        super().__init__(f"The model in {path} does not load: {cause[:300]}\n{cure}")
        self.cause = cause


class ModelFile:
    """A `trusted` file was written by this process, so Keras's safe mode need not guard it."""

    def __init__(self, path: Path, *, trusted: bool = False) -> None:
        self.path, self.is_trusted = path, trusted
        if not path.is_file():
            raise TpuMagicError(
                f"The model file {path} is missing. Restore it, or scan with `fresh=True`."
            )
        try:
            with zipfile.ZipFile(path) as archive:
                self.config: Config = dict(json.loads(archive.read(_CONFIG)))
        except Exception as error:  # zipfile and zlib have many for a file that is cut or spoilt.
            raise TpuMagicError(
                f"The model in {path} does not load: {error}\nThe file may be damaged."
            ) from error

    def load(self, definitions: Mapping[str, Any], *, compiled: bool = True) -> keras.Model:
        """The lambdas among `definitions` take the place of the stored ones, which lack globals."""
        if WEIGHTS_ONLY in (self.config.get("config") or ()):
            cure = "Run the scan's cell again: it reuses the trials, and its result can rebuild it."
            raise UnloadableError(self.path, "only its weights could be stored.", cure)
        config = copy.deepcopy(self.config)
        for name, entry in lambdas_in(config).items():
            if name in definitions:
                refer_by_name(entry, name)
        is_safe = not self.is_trusted or bool(lambdas_in(config))
        with self._explaining(), self._with_config(config) as path, _loading():
            return keras.saving.load_model(path, dict(definitions), compiled, safe_mode=is_safe)

    def load_weights(self, model: keras.Model) -> None:
        with self._explaining(), _loading(), warnings.catch_warnings():
            # A model that has not trained has no optimizer variables to fill.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model.load_weights(self.path)

    def compile(self, model: keras.Model, definitions: Mapping[str, Any]) -> None:
        """Give another model this one's loss, metrics and optimizer settings."""
        settings = copy.deepcopy(self.config)
        for name, entry in lambdas_in(settings).items():
            refer_by_name(entry, name)
        if settings.get("compile_config"):
            with self._explaining(), _loading(), keras.saving.custom_object_scope(definitions):
                model.compile_from_config(settings["compile_config"])

    @contextmanager
    def _with_config(self, config: Config) -> Iterator[Path]:
        if lambdas_in(config).keys() == lambdas_in(self.config).keys():
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
            path = Path(folder, self.path.name)
            with zipfile.ZipFile(self.path) as source, zipfile.ZipFile(path, "w") as target:
                target.writestr(_CONFIG, json.dumps(config))
                for name in set(source.namelist()) - {_CONFIG}:
                    with source.open(name) as old, target.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
            yield path

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except TpuMagicError:
            raise
        except Exception as error:  # Keras, h5py and the user's own layers each have theirs.
            cause = first_cause(error)
            raise UnloadableError(self.path, cause, self._cure(f"{error} {cause}")) from error

    def _cure(self, message: str) -> str:
        if "safe_mode" in message:
            call = f"keras.saving.load_model({str(self.path)!r}, safe_mode=False)"
            return f"If you trust it, use `{call}`, or run the scan's cell again for its result."
        if "Could not locate" in message or "Could not interpret" in message:
            return (
                "Pass your own layers and functions: `best_model(custom_objects={'Name': Name})`."
            )
        return "The file may be damaged, or a layer's `get_config` may be incomplete."


def _loading() -> ExitStack:
    stack = ExitStack()
    stack.enter_context(without_importing_tensorflow())
    if keras.backend.backend() == "jax":
        from tpu_magic.backends.attention import correct_attention

        stack.enter_context(correct_attention())
    return stack
