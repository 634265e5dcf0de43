"""GEM's projection by another road than the library's: bounded least squares on the rows, with no Gram matrix."""

import numpy as np
import torch
from scipy.optimize import lsq_linear


def projected(gradient, rows, margin):
    if (rows @ gradient >= 0).all():
        return gradient
    v = lsq_linear(rows.T.numpy(), -gradient.numpy(), bounds=(margin, np.inf), method="bvls", tol=1e-14).x
    return gradient + rows.T @ torch.from_numpy(v)
