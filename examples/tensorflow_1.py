"""A TensorFlow 1 training script, of which only the import has changed. It needs scikit-learn and the extra `viz`.

`python examples/tensorflow_1.py LOGDIR` keeps the checkpoints, and the summaries for `tensorboard --logdir LOGDIR`.
"""

import sys
import tempfile

import numpy as np
from sklearn.datasets import load_digits

import fusedflow.v1 as tf  # It was: import tensorflow.compat.v1 as tf


def layer(x, units, name):
    with tf.variable_scope(name):
        weights = tf.get_variable("weights", [x.get_shape()[1], units], regularizer=tf.nn.l2_loss)
        bias = tf.get_variable("bias", [units], initializer=tf.zeros_initializer())
        tf.summary.histogram("weights", weights)
        return tf.matmul(x, weights) + bias


def main(logdir):
    tf.disable_v2_behavior()
    tf.set_random_seed(0)
    images, labels = tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.int64, [None])
    keep_prob = tf.placeholder_with_default(1.0, [])
    logits = layer(tf.nn.dropout(tf.nn.relu(layer(images / 16, 128, "hidden")), keep_prob), 10, "output")
    errors = tf.nn.softmax_cross_entropy_with_logits_v2(labels=tf.one_hot(labels, 10), logits=logits)
    loss = tf.reduce_mean(errors) + 1e-4 * tf.losses.get_regularization_loss()
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))
    tf.summary.scalar("loss", loss)

    step, optimizer = tf.train.get_or_create_global_step(), tf.train.AdamOptimizer(0.01)
    gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    train = optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 5.0)[0], variables, strict=True), step)
    summaries, saver = tf.summary.merge_all(), tf.train.Saver()

    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    held_out, known = np.split(rng.permutation(len(x)), [300])
    with tf.Session() as sess, tf.summary.FileWriter(logdir, sess.graph) as writer:
        sess.run(tf.global_variables_initializer())
        for number, batch in enumerate(rng.choice(known, (300, 64))):
            feeds = {images: x[batch], labels: y[batch], keep_prob: 0.8}
            if number % 20 == 0:
                writer.add_summary(sess.run(summaries, feeds), number)
            sess.run(train, feeds)
        saver.save(sess, f"{logdir}/model", global_step=step)
    with tf.Session() as sess:
        saver.restore(sess, tf.train.latest_checkpoint(logdir))
        score = accuracy.eval({images: x[held_out], labels: y[held_out]})
    print(f"Accuracy on held-out digits: {score:.1%}")
    assert score > 0.95


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
