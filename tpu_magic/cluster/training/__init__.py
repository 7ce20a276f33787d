"""One model on several workers.

The caller (`run`, `crew`) starts the processes, asks for one epoch at a time and keeps the books.
Each process is a `member`, which hands the steps to the engine for its backend.
"""

from tpu_magic.cluster.training.run import train

__all__ = ["train"]
