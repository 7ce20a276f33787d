"""One model on several workers, and the follower that evaluates its checkpoints.

The caller starts the processes, asks for one epoch at a time and keeps the books (`run`,
`worker_group`). Each process hands the steps to the stepper for its backend.
"""

from tpu_magic.training.run import train

__all__ = ["train"]
