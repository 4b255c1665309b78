"""Splits a data set among nodes, so that each sees mostly a few classes."""

import numpy as np

from onert_train.ir import Array


def skewed_shares(labels: Array, nodes: int, alpha: float, seed: int) -> list[Array]:
    """Returns each node's rows. Each class is divided by a draw from Dirichlet(alpha); a smaller alpha skews more."""
    random = np.random.default_rng(seed)
    owners = np.empty(len(labels), int)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        owners[rows] = random.choice(nodes, len(rows), p=random.dirichlet([alpha] * nodes))
    return [np.flatnonzero(owners == node) for node in range(nodes)]
