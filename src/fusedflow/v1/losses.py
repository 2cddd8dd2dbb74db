"""Weighted losses, which are also kept in a collection."""

import enum
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.locations import located
from fusedflow.errors import ShapeError
from fusedflow.v1 import _arrays, math, nn
from fusedflow.v1._graph import alike, get_default_graph, in_graph, op, tensor


class Reduction(enum.StrEnum):
    NONE = "none"
    SUM = "weighted_sum"
    MEAN = "weighted_mean"
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"


_LOSSES, _USUAL = ff.GraphKeys.LOSSES, Reduction.SUM_BY_NONZERO_WEIGHTS


@op("weighted_loss")
def _weighted(losses: Any, weights: Any, reduction: Reduction, name: Any = None) -> Any:
    x = tensor(losses)
    if (weights := tensor(weights, x.dtype)).ndim not in (0, x.ndim):
        raise ShapeError(located(f"weights of shape {weights.shape} do not have the axes of losses of shape {x.shape}"))
    weights = np.broadcast_to(weights, x.shape)
    if reduction is Reduction.NONE or reduction is Reduction.SUM:
        return x * weights if reduction is Reduction.NONE else np.sum(x * weights)
    counted = {Reduction.MEAN: weights, _USUAL: weights != 0}.get(reduction, np.ones_like(weights))
    count = np.sum(counted, dtype=x.dtype)
    return np.where(count == 0, 0, np.sum(x * weights) / count)


@in_graph
def compute_weighted_loss(
    losses: Any, weights: Any = 1.0, scope: Any = None, loss_collection: Any = _LOSSES, reduction: str = _USUAL
) -> Any:
    add_loss(loss := _weighted(losses, weights, Reduction(reduction), name=scope), loss_collection)
    return loss


@op("Sub")
def _errors(labels: Any, predictions: Any) -> Any:
    x = tensor(predictions)
    if (targets := tensor(labels, x.dtype)).shape != x.shape:
        raise ShapeError(located(f"the labels have shape {targets.shape}, but the predictions have {x.shape}"))
    return x - targets


def mean_squared_error(labels: Any, predictions: Any, weights: Any = 1.0, *args: Any, **kwargs: Any) -> Any:
    return compute_weighted_loss(math.square(_errors(labels, predictions)), weights, *args, **kwargs)


def absolute_difference(labels: Any, predictions: Any, weights: Any = 1.0, *args: Any, **kwargs: Any) -> Any:
    return compute_weighted_loss(math.abs(_errors(labels, predictions)), weights, *args, **kwargs)


def huber_loss(labels: Any, predictions: Any, weights: Any = 1.0, delta: Any = 1.0, *args: Any, **kwargs: Any) -> Any:
    size = math.abs(_errors(labels, predictions))
    near = math.minimum(size, delta)
    return compute_weighted_loss(0.5 * near * near + delta * (size - near), weights, *args, **kwargs)


@op("smoothed")
def _smoothed(labels: Any, logits: Any, smoothing: Any, is_binary: bool) -> Any:
    x, smoothing = alike(logits, smoothing)
    return tensor(labels, x.dtype) * (1 - smoothing) + smoothing / (2 if is_binary else x.shape[-1])


def softmax_cross_entropy(
    onehot_labels: Any, logits: Any, weights: Any = 1.0, label_smoothing: Any = 0, *args: Any, **kwargs: Any
) -> Any:
    labels = _arrays.stop_gradient(_smoothed(onehot_labels, logits, label_smoothing, False))
    return compute_weighted_loss(nn.softmax_cross_entropy_with_logits_v2(labels, logits), weights, *args, **kwargs)


def sigmoid_cross_entropy(
    multi_class_labels: Any, logits: Any, weights: Any = 1.0, label_smoothing: Any = 0, *args: Any, **kwargs: Any
) -> Any:
    labels = _smoothed(multi_class_labels, logits, label_smoothing, True)
    losses = nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)
    return compute_weighted_loss(losses, weights, *args, **kwargs)


@op("Squeeze")
def _without_class_axis(value: Any, logits: Any) -> Any:
    x = tensor(value)
    return np.squeeze(x, -1) if x.ndim == np.ndim(logits) else x


def sparse_softmax_cross_entropy(labels: Any, logits: Any, weights: Any = 1.0, *args: Any, **kwargs: Any) -> Any:
    losses = nn.sparse_softmax_cross_entropy_with_logits(labels=_without_class_axis(labels, logits), logits=logits)
    return compute_weighted_loss(losses, _without_class_axis(weights, logits), *args, **kwargs)


def add_loss(loss: Any, loss_collection: Any = _LOSSES) -> None:
    if loss_collection and getattr(loss, "_graph", None):
        loss._graph.add_to_collection(loss_collection, loss)


def get_losses(scope: Any = None, loss_collection: Any = _LOSSES) -> list[Any]:
    return get_default_graph().get_collection(loss_collection, scope)


def get_regularization_losses(scope: Any = None) -> list[Any]:
    return get_losses(scope, ff.GraphKeys.REGULARIZATION_LOSSES)


def get_regularization_loss(scope: Any = None, name: str = "total_regularization_loss") -> Any:
    return math.add_n(get_regularization_losses(scope) or [0.0], name=name)


def get_total_loss(add_regularization_losses: bool = True, name: str = "total_loss", scope: Any = None) -> Any:
    penalties = get_regularization_losses(scope) if add_regularization_losses else []
    return math.add_n([*get_losses(scope), *penalties], name=name)
