"""What steers a scan, beside its space and its searcher."""

from dataclasses import dataclass
from typing import Any

from tpu_magic.search.limits import Limits
from tpu_magic.search.objective import Objective
from tpu_magic.search.talos_adapter import Reduction


@dataclass(frozen=True, kw_only=True)
class Rules:
    objective: Objective
    limits: Limits
    reduction: Reduction
    search: Any
    prune: Any
    repeats: int
    confirm: int  # How many finalists, which may be none.
    retry: bool
    save_models: bool
    keep_models: int | None
    print_params: bool
    show: bool

    @property
    def learns(self) -> bool:
        """Whether a finished trial can change which trials follow it, or how far they run."""
        steers = (self.prune, self.reduction.reduction_method, self.limits.target)
        return self.search not in ("grid", "random") or any(each is not None for each in steers)
