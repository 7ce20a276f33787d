"""One model on several workers, and the follower that evaluates its checkpoints.

The caller (`run`, `worker_group`) starts the processes, asks for one epoch at a time and keeps the
books. Each process is a `member`, which hands the steps to the stepper for its backend.
"""

from tpu_magic.training.run import train

__all__ = ["train"]
