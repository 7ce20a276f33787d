"""The one error and the one warning that tpu_magic raises."""


class TpuMagicError(Exception):
    """A refusal. Its message names the cause and the cure."""


class TpuMagicWarning(UserWarning):
    """A notice of something that tpu_magic changed or found suspect."""
