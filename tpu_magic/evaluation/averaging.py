"""Whether the models of some evaluations can be averaged. Their records tell, without a model."""

from collections.abc import Sequence

import numpy as np

from tpu_magic.storage import Result

# By `Result.model_obstacle`.
MODEL_OBSTACLES = {
    "no_call": "they have no `call`, and so no outputs",
    "own_loss": "they compute their own loss, which an average would not have",
    "discrete_output": "an output is not a float, and a mean of ids or classes means nothing",
}


def obstacle_to_average(evaluations: Sequence[Result]) -> str | None:
    """Why their models cannot be averaged, as a clause that follows "because"."""
    if len(evaluations) < 2:
        return None
    for each in evaluations:
        if each.model_obstacle in MODEL_OBSTACLES:
            return MODEL_OBSTACLES[each.model_obstacle]
    if not _are_prepared_alike([each for each in evaluations if each.row_marks]):
        return (
            "they take differently prepared rows, as when the function fits a scaler or a PCA in "
            "each fold"
        )
    return None


def _are_prepared_alike(evaluations: list[Result]) -> bool:
    """Whether a chain of pairs links them all. Two that sampled their rows may share none."""
    frontier, apart = evaluations[:1], evaluations[1:]
    while frontier and apart:
        one = frontier.pop()
        agrees = [_agree(one, other) for other in apart]
        frontier += [other for other, does in zip(apart, agrees, strict=True) if does]
        apart = [other for other, does in zip(apart, agrees, strict=True) if not does]
    return not apart


def _agree(one: Result, other: Result) -> bool:
    """They met the same rows in the same form, or their held-out rows were scaled alike."""
    marks = set(one.row_marks), set(other.row_marks)
    if len(marks[0] & marks[1]) >= min(2, *map(len, marks)):  # A row of zeros is alike by chance.
        return True
    if one.input_digests and one.input_digests[-1:] == other.input_digests[-1:]:
        return True
    is_comparable = len(one.scaling) == len(other.scaling) > 0
    return is_comparable and np.allclose(one.scaling, other.scaling, rtol=1e-4, atol=0)
