"""Going away: `Channel` is in `workers`."""

from tpu_magic.cluster.workers import Channel

__all__ = ["Channel"]
