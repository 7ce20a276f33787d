"""The one error and the one warning that tpu_magic raises."""


class TpuMagicError(Exception):
    """A refusal. Its message names the cause and the cure."""


class UnsoundScan(TpuMagicError):
    """An evaluation has shown that the scan's scores would be wrong. It stops the whole scan."""


class TpuMagicWarning(UserWarning):
    """A notice of something that tpu_magic changed or found suspect."""


def first_cause(error: BaseException) -> str:
    """Keras wraps the real error in one per level of the model, each with a whole config."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error).partition("Full object config")[0].strip()
