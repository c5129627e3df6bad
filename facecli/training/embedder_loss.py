"""The objective of `train-embedder`: distillation from a teacher, and an additive angular margin."""

import math

import keras
from keras import ops

from facecli.core.records import Array
from facecli.training.layers import Tensor, compute_l2_norm, compute_masked_mean
from facecli.training.trainer import Objective, Terms

LOGIT_SCALE = 32.0


class EmbedderLoss(Objective):
    """Distillation is a squared error, not an angle, so a face that shows little of its identity gets a small norm."""

    def __init__(
        self,
        network: keras.Model,
        term_weights: dict[str, float],
        whitening: Array,
        centroids: Array,
        margin: float,
        target_power: float,
    ) -> None:
        """`centroids`, shape (K, D), have unit norm. `margin` is in radians. `target_power` is a mean squared norm."""
        super().__init__(network, term_weights, ("cosine",))
        self._whitening = whitening
        self._margin = margin
        self._target_power = float(target_power)
        self.centroids = self.add_weight(
            shape=centroids.shape, initializer="zeros", name="centroids", trainable="margin" in self.term_weights
        )
        # Adam's steps have a fixed size, and would move centroids of unit norm away from their identities.
        self.centroids.assign(centroids * math.sqrt(centroids.shape[1]))

    def compute_terms(self, batch: Terms, training: bool) -> Terms:
        embeddings = self.network(batch["image"], training=training) @ self._whitening
        targets = batch["target"]
        directions = embeddings / compute_l2_norm(embeddings)[:, None]
        terms = {
            "distillation": ops.mean(ops.sum(ops.square(embeddings - targets), axis=1)) / self._target_power,
            "cosine": ops.mean(ops.sum(directions * targets, axis=1) / compute_l2_norm(targets)),
        }
        if "margin" in self.term_weights:
            compute_margin_loss = self._compute_arcface_loss if training else _compute_in_batch_loss
            terms["margin"] = compute_margin_loss(directions, batch["identity"])
        return terms

    def _compute_arcface_loss(self, directions: Tensor, identities: Tensor) -> Tensor:
        """Return the cross-entropy with an additive angular margin (Deng et al., 2019) against the centroids."""
        cosines = directions @ ops.transpose(self.centroids) / compute_l2_norm(self.centroids)
        is_genuine = ops.one_hot(identities, self.centroids.shape[0])
        genuine = ops.cos(ops.arccos(ops.clip(ops.sum(cosines * is_genuine, axis=1), -0.999, 0.999)) + self._margin)
        return _compute_cross_entropy(LOGIT_SCALE * genuine, LOGIT_SCALE * cosines, is_genuine, identities >= 0)


def _compute_in_batch_loss(directions: Tensor, identities: Tensor) -> Tensor:
    """Return the validation loss. A held-out identity has no centroid, so its other faces in the batch serve as one.

    Cosines are in units of the impostors' standard deviation. With a fixed scale and a margin, a network that made all
    faces alike would have a lower loss than one that separates most identities.
    """
    is_genuine = ops.cast(ops.logical_and(identities[:, None] == identities[None], identities[:, None] >= 0), "float32")
    centroids = is_genuine @ directions - directions
    cosines = directions @ ops.transpose(directions)
    genuine = ops.sum(directions * centroids, axis=1) / compute_l2_norm(centroids)
    is_impostor = (1 - is_genuine) * (1 - ops.eye(ops.shape(is_genuine)[0]))
    deviation = ops.sqrt(
        compute_masked_mean(ops.square(cosines - compute_masked_mean(cosines, is_impostor)), is_impostor) + 1e-8
    )
    has_genuine_pair = ops.sum(is_genuine, axis=1) > 1
    return _compute_cross_entropy(genuine / deviation, cosines / deviation, 1 - is_impostor, has_genuine_pair)


def _compute_cross_entropy(genuine_logits: Tensor, logits: Tensor, is_excluded: Tensor, is_counted: Tensor) -> Tensor:
    """Return the mean over the counted rows, of `genuine_logits` (N,) against the `logits` (N, K) not excluded."""
    impostor_logits = ops.logsumexp(ops.where(is_excluded > 0, -1e9, logits), axis=1)
    return compute_masked_mean(ops.softplus(impostor_logits - genuine_logits), ops.cast(is_counted, "float32"))
