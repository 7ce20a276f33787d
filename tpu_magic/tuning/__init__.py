"""A KerasTuner's `search` as one scan. Importing this imports KerasTuner, which is optional.

The call becomes the arguments of `scan` (entry.py), and the hypermodel its model function
(model_function.py). A new oracle like the tuner's chooses the trials (searcher.py).
The run is the truth: each search writes the tuner's own files anew from it (project.py).
"""

from tpu_magic.tuning.entry import redirecting_tuners

__all__ = ["redirecting_tuners"]
