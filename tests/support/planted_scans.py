"""Simulated scans whose truth is known: healthy ones, and ones with one planted fault."""

import itertools
from dataclasses import dataclass

import numpy as np

from tpu_magic.advice import advise
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search.space import without_optuna
from tpu_magic.storage import Ranking, TrialRecord

FAULTS = ("edge", "diverged", "undertrained", "overfit", "irrelevant", "noise")
SEARCHES = ("grid", "sample", "random", "tpe")
EPOCHS = 20
_LISTS = {
    "rate": [1e-4, 3e-4, 1e-3, 3e-3, 1e-2],
    "units": [16, 64, 256],
    "activation": ["relu", "elu", "tanh"],
}


@dataclass
class Planted:
    trials: list
    params: dict
    metric: str
    direction: str
    parameter: str | None  # The one at fault.

    def advice(self):
        return advise(self.trials, self.params, Ranking(self.metric, self.direction))


def record(number, params, curve=(1.0,), status="completed", metric="val_loss", **fields):
    """A stored trial whose score is the end of its curve."""
    curve = [float(value) for value in curve]
    is_scored = status in ("completed", "pruned")
    defaults = {
        "keys": {name: digest_of(value) for name, value in params.items()},
        "metrics": {metric: curve[-1]} if is_scored else {},
        "history": {metric: curve},
        "error": "ValueError: no good" if status == "failed" else None,
    }
    fields = {**defaults, **fields}
    return TrialRecord(number=number, params=params, status=status, epochs=len(curve), **fields)


class Truth:
    """A bowl with a tilt between two parameters, of random place, depth and noise."""

    def __init__(self, random, fault):
        self.random, self.fault = random, fault
        self.centre = {name: random.uniform(0.35, 0.65) for name in ("rate", "units")}
        self.depth = {name: random.uniform(0.6, 1.5) for name in self.centre}
        self.tilt = random.uniform(-0.3, 0.3)
        costs = random.permutation([0, 1, 2]) * random.uniform(0.04, 0.1)
        self.costs = dict(zip(_LISTS["activation"], costs, strict=True))
        self.seed_noise = random.uniform(0.001, 0.01)
        self.jitter = random.uniform(0.02, 0.04) if fault == "noise" else 0.0005
        self.parameter = None
        if fault == "edge":
            self.parameter = random.choice(list(self.centre))
            self.centre[self.parameter] = 0.5 + random.choice([-1, 1]) * random.uniform(0.7, 1.0)
            self.depth[self.parameter] /= 2
        elif fault == "irrelevant":
            self.parameter = random.choice(["units", "activation"])
            if self.parameter == "units":
                self.depth["units"] = self.tilt = 0
            else:
                self.costs = dict.fromkeys(self.costs, 0)
        elif fault == "diverged":
            self.parameter = "rate"
            self.cliff = random.uniform(0.6, 0.75)
        self.breaks_as = random.choice(["diverged", "failed"])

    def run(self, params):
        """The status, and the loss in each epoch."""
        at = {"rate": np.log(params["rate"] / 1e-4) / np.log(100)}
        at["units"] = np.log(params["units"] / 16) / np.log(16)
        if self.fault == "diverged" and at["rate"] > self.cliff:
            return self.breaks_as, [2.0]
        if self.random.random() < 0.02:
            return "failed", [2.0]
        off = {name: at[name] - self.centre[name] for name in at}
        excess = sum(self.depth[name] * off[name] ** 2 for name in off)
        excess += self.tilt * off["rate"] * off["units"] + self.costs[params["activation"]]
        if self.fault == "noise":
            excess /= 10
        final = 0.3 + excess + self.random.normal(0, self.seed_noise)
        time = np.linspace(0, 1, EPOCHS)
        speed = self.random.uniform(*((1, 2.5) if self.fault == "undertrained" else (8, 15)))
        curve = final + np.exp(-speed * time) - np.exp(-speed)
        if self.fault == "overfit":
            curve += self.random.uniform(0.1, 0.3) * (time - 0.4).clip(min=0)
        return "completed", curve + self.random.normal(0, self.jitter, EPOCHS)


def planted(seed, fault, search):
    """45 trials of a grid, 36 of a sample of it, or 60 drawn at random or by TPE with pruning."""
    random = np.random.default_rng([seed, SEARCHES.index(search)])
    truth = Truth(random, fault)
    metric, direction = [("val_loss", "min"), ("val_accuracy", "max")][seed % 2]
    trials = []

    def run(params, median=np.inf):
        status, losses = truth.run(params)
        if status == "completed" and losses[4] > median:
            status, losses = "pruned", losses[:5]
        curve = losses if direction == "min" else 1 - np.asarray(losses) / 4
        trials.append(record(len(trials), params, curve, status, metric))
        return status, losses

    if search in ("grid", "sample"):
        params = _LISTS
        points = list(itertools.product(*params.values()))
        for row in random.permutation(len(points))[: None if search == "grid" else 36]:
            run(dict(zip(params, points[row], strict=True)))
    else:
        params = _ask_optuna(run, seed, search)
    return Planted(trials, params, metric, direction, truth.parameter)


def _ask_optuna(run, seed, search):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {
        "rate": optuna.distributions.FloatDistribution(1e-4, 1e-2, log=True),
        "units": optuna.distributions.IntDistribution(16, 256, log=True),
        "activation": optuna.distributions.CategoricalDistribution(_LISTS["activation"]),
    }
    samplers = {"random": optuna.samplers.RandomSampler, "tpe": optuna.samplers.TPESampler}
    study = optuna.create_study(sampler=samplers[search](seed=seed))
    early = []
    for _ in range(60):
        trial = study.ask(space)
        prunes = search == "tpe" and len(early) >= 5
        status, losses = run(trial.params, np.median(early) if prunes else np.inf)
        if status == "completed":
            early.append(losses[4])
            study.tell(trial, losses[-1])
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return {name: without_optuna(values) for name, values in space.items()}
