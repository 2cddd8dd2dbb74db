"""Writes a pickle of one of each kind of object, for later releases to open: `python make.py FILE`."""

import pickle
import sys
from pathlib import Path

import numpy as np

import fusedflow as ff

weights, optimizer, rng = ff.Variable([1.0, 2.0], name="weights"), ff.optimizers.Adam(0.5), ff.random.default_rng(7)
optimizer.apply_gradients([(np.ones(2), weights)])
rng.random()
objects = {
    "tensor": ff.constant([3, 4]),
    "weights": weights,
    "optimizer": optimizer,
    "sgd": ff.optimizers.SGD(0.1),
    "rng": rng,
    "function": ff.function(np.negative, device="/CPU:0", input_signature=[ff.TensorSpec([None])]),
    "transforms": [transform(np.sum) for transform in (ff.grad, ff.value_and_grad, ff.jacobian, ff.hessian, ff.vmap)],
    "factors": ff.function(lambda a: (np.linalg.qr(a), np.linalg.svd(a), np.linalg.eigh(a), np.linalg.slogdet(a)))(
        np.eye(2)
    ),
}
Path(sys.argv[1]).write_bytes(pickle.dumps(objects, 4))
