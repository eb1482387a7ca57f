"""Trains one network, with a chance to save after every few thousand rows."""

import copy
import hashlib
import warnings
from dataclasses import dataclass
from math import ceil, isfinite
from typing import Any

import numpy as np
from prefect import task
from prefect.cache_policies import NO_CACHE
from sklearn.model_selection import ParameterGrid  # type: ignore[import-untyped]
from sklearn.neural_network import MLPClassifier, MLPRegressor  # type: ignore[import-untyped]
from sklearn.pipeline import Pipeline  # type: ignore[import-untyped]

from prefect_spot import SpotError, resumable
from prefect_spot_flows.sweep.examples import Examples

ROWS_IN_STEP = 10_000
_OURS = {"random_state": "seed", "max_iter": "epochs", "early_stopping": "epochs"}


@dataclass(frozen=True)
class Fit:
    model: Any
    score: float | None
    weights: str


def combinations(grid: dict[str, Any], data: Examples) -> list[dict[str, Any]]:
    """Each is tried on a few rows, so that a mistake is found before a node is bought."""
    if taken := sorted(grid.keys() & _OURS.keys()):
        raise SpotError(f'training: grid cannot set "{taken[0]}"; use the flow\'s {_OURS[taken[0]]}')
    if grid.get("solver") == "lbfgs" or "lbfgs" in (grid.get("solver") or ()):
        raise SpotError('training: the solver "lbfgs" cannot be checkpointed; use "adam" or "sgd"')
    try:
        found = list(
            ParameterGrid({name: each if isinstance(each, list) else [each] for name, each in grid.items()})
        )
        for parameters in found:
            with warnings.catch_warnings(action="ignore"):
                _learn(_model(parameters, data, 0), data, np.arange(2))
    except (TypeError, ValueError) as error:
        raise SpotError(f"training: grid cannot be used ({error}); correct it") from None
    return found


@task(cache_policy=NO_CACHE)
def train(parameters: dict[str, Any], data: Examples, epochs: int, seed: int) -> Fit:
    model, rows = _model(parameters, data, seed), len(data.train_y)
    steps_in_epoch = ceil(rows / ROWS_IN_STEP)
    shuffled: dict[int, list[Any]] = {}
    for step in resumable(range(epochs * steps_in_epoch), state=model):
        epoch, part = divmod(step, steps_in_epoch)
        if not _learn(model, data, _parts(shuffled, rows, steps_in_epoch, seed, epoch)[part]):
            return Fit(model, None, "")
    weights = hashlib.sha256(b"".join(layer.tobytes() for layer in [*model.coefs_, *model.intercepts_]))
    try:
        score = float(model.score(data.held_x, data.held_y))
    except ValueError:  # its predictions overflow
        return Fit(model, None, weights.hexdigest())
    return Fit(model, score if isfinite(score) else None, weights.hexdigest())


def pipeline(encoder: Any, model: Any, data: Examples) -> Pipeline:
    """Predicts from a table like the source, in the target's own units."""
    if data.classes is None:
        model = copy.deepcopy(model)
        model.coefs_[-1] = model.coefs_[-1] * data.spread
        model.intercepts_[-1] = model.intercepts_[-1] * data.spread + data.mean
    return Pipeline([("encoder", encoder), ("network", model)])


def _model(parameters: dict[str, Any], data: Examples, seed: int) -> Any:
    # A generator, not a number: it is saved with the model, and does not start again with each step.
    network = MLPRegressor if data.classes is None else MLPClassifier
    return network(**parameters, random_state=np.random.RandomState(seed))


def _parts(cache: dict[int, list[Any]], rows: int, count: int, seed: int, epoch: int) -> list[Any]:
    """An epoch's order follows from its number, so it need not be saved."""
    if epoch not in cache:
        cache.clear()
        cache[epoch] = np.array_split(np.random.default_rng([seed, epoch]).permutation(rows), count)
    return cache[epoch]


def _learn(model: Any, data: Examples, rows: Any) -> bool:
    """False once the model has diverged."""
    classes = {} if data.classes is None else {"classes": data.classes}
    try:
        model.partial_fit(data.train_x[rows], data.train_y[rows], **classes)
    except ValueError as error:
        if "non-finite" not in str(error):
            raise
        return False
    return True
