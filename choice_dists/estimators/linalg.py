"""Linear algebra that gives the same answer whatever the parameters' units."""

import numpy as np

#: Relative eigenvalues below this are rounding.
_ROUNDING = 1e-13


def spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a symmetric matrix's scales, and the eigenvalues and vectors once it is scaled."""
    scale = np.sqrt(np.abs(np.diag(matrix)))
    scale = np.where(scale > 1e-100, scale, 1.0)
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    return scale, values, vectors


def inverse_root(matrix: np.ndarray, floor: float = _ROUNDING) -> np.ndarray:
    """Return F such that F F' inverts the matrix, once its eigenvalues are made positive."""
    scale, values, vectors = spectrum(matrix)
    return vectors / np.sqrt(np.maximum(np.abs(values), floor)) / scale[:, None]


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a matrix, once its eigenvalues are made positive."""
    root = inverse_root(matrix)
    return root @ root.T


def positive(matrix: np.ndarray) -> np.ndarray:
    """Make a matrix's eigenvalues positive, so that a Newton step goes uphill."""
    scale, values, vectors = spectrum(matrix)
    root = vectors * np.sqrt(np.maximum(np.abs(values), _ROUNDING)) * scale[:, None]
    return root @ root.T


def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Raise a positive definite matrix, whose axes share one unit, to a power."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, _ROUNDING * values.max(initial=0)) ** exponent @ vectors.T


def pseudo_inverse(matrix: np.ndarray) -> np.ndarray:
    """Return a generalised inverse of a Jacobian (k, P) whose rows have any units."""
    norms = np.linalg.norm(matrix, axis=1)
    norms = np.where(norms > 0, norms, 1.0)
    return np.linalg.pinv(matrix / norms[:, None], rcond=1e-13) / norms


def independent_rows(matrix: np.ndarray, tolerance: float = 1e-10) -> np.ndarray:
    """Mark the rows that are not combinations of earlier ones."""
    basis, kept = np.zeros((0, matrix.shape[1])), np.zeros(len(matrix), bool)
    for k, row in enumerate(matrix):
        rest = row - row @ basis.T @ basis
        if np.linalg.norm(rest) > tolerance * np.linalg.norm(row) and len(basis) < len(row):
            basis, kept[k] = np.vstack([basis, rest / np.linalg.norm(rest)]), True
    return kept


def weighted_outer(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum the outer products of ``rows`` (n, P), without a copy if there is no need for one."""
    return rows.T @ rows if (weights == 1).all() else (rows.T * weights) @ rows


def group_sums(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Sum the rows of ``values`` (n, P) within each of ``count`` groups."""
    return np.stack([np.bincount(groups, column, count) for column in values.T], axis=1)
