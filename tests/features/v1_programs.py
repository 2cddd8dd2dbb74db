"""Programs that run on both TensorFlow and `fusedflow.v1`.

With tensorflow and tf_keras, `python tests/features/v1_programs.py` records what it gives in `v1_results.json`.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

RESULTS = Path(__file__).with_name("v1_results.json")
X = np.float32([[0.5, -1.0, 2.0, 0.0], [2.0, 2.0, -0.25, 7.0]])
IMAGES = np.float32(np.arange(20).reshape(1, 5, 4, 1) * 7 % 6)

# Each is evaluated with `x`, a placeholder of shape (None, 4), and `labels` and `images`.
EXPRESSIONS = """
tf.split(x, [2, 2], 1), tf.split(x, [1, -1], axis=1), tf.split(x, 2, 1), tf.unstack(x, axis=1)
tf.constant([1, 2], shape=[2, 2]), tf.constant(1.5), tf.zeros([2]), tf.ones_like(labels), tf.fill([2], 3), tf.eye(2)
tf.range(3), tf.range(1.0, 2.0, 0.5), tf.linspace(0.0, 1.0, 3), tf.add(1, 2), tf.sqrt(4.0), tf.size(x), tf.rank(x)
x * np.arange(4.0) + [1, 2, 3, 4], x @ np.ones((4, 1)), labels / 2, labels // 2, tf.div(labels, 2), x > np.float64(1)
tf.shape(x), tf.reshape(x, [tf.shape(x)[0] * 2, -1]), tf.zeros(tf.shape(x)), x / tf.cast(tf.shape(x)[0], tf.float32)
tf.reshape(x, tf.stack([tf.shape(x)[0], 2, 2])), tf.ones(tf.concat([tf.shape(x)[:1], [3]], 0)), tf.tile(x, [1, 2])
tf.reshape(x, [-1, x.get_shape()[1].value // 2]), tf.ones([x.shape.ndims, x.shape.as_list()[1]]), tf.transpose(x)
tf.concat([x, x * 2], 1), tf.stack([x, x], 1), tf.squeeze(tf.expand_dims(x, -1), [2]), tf.reverse(x, [1])
tf.slice(x, [0, 1], [-1, 2]), tf.pad(x, [[0, 0], [1, 2]]), tf.pad(x, [[0, 0], [1, 1]], "REFLECT"), x[:, 1]
tf.gather(x, [3, 3], axis=1), tf.gather(x, labels, batch_dims=1), tf.gather_nd(x, [[1, 2]]), tf.gather(x, 1)
tf.one_hot(labels, 3), tf.one_hot([0, -1], 2, 5, 1, axis=0), tf.where(labels > 1, x, -x), tf.where(x > 0, x, x * x)
tf.reduce_sum(labels), tf.reduce_mean(labels), tf.reduce_mean(x, reduction_indices=[1], keep_dims=True)
tf.reduce_max(x, 1), tf.reduce_prod(x, 0), tf.reduce_logsumexp(x, 1), tf.reduce_any(x > 3), tf.math.reduce_std(x)
tf.argmax(x), tf.argmin(x, 1, output_type=tf.int32), tf.cumsum(x, 1, True, True), tf.norm(x), tf.add_n([x, x])
tf.matmul(x, x, transpose_b=True), tf.tensordot(x, x, [[0], [0]]), tf.einsum("ij,ij->i", x, x), tf.pow(x, 2)
tf.maximum(x, 2), tf.minimum(0.0, x), tf.clip_by_value(x, 0, 2), tf.clip_by_norm(x, 3, [1]), tf.sigmoid(x), tf.round(x)
tf.clip_by_global_norm([x, 2 * x], 5), tf.squared_difference(x, 1), tf.equal(labels, 3), tf.math.log_sigmoid(x)
tf.nn.relu(x), tf.nn.relu6(x), tf.nn.leaky_relu(x), tf.nn.elu(x), tf.nn.selu(x), tf.nn.softplus(x), tf.nn.softsign(x)
tf.nn.softmax(x), tf.nn.log_softmax(x, 0), tf.nn.l2_loss(x), tf.nn.l2_normalize(x, 1), tf.nn.moments(x, [0])
tf.nn.top_k(x, 2), tf.nn.in_top_k(x, labels, 1), tf.nn.embedding_lookup(x, [[1, 0]]), tf.nn.dropout(x, 1.0)
tf.nn.batch_normalization(x, 1.0, 4.0, None, 3.0, 1e-3), tf.nn.xw_plus_b(x, tf.ones([4, 2]), [1.0, 2.0])
tf.nn.softmax_cross_entropy_with_logits(labels=tf.nn.softmax(x * x), logits=x)
tf.nn.softmax_cross_entropy_with_logits_v2(labels=tf.nn.softmax(x * x), logits=x)
tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x)
tf.nn.sigmoid_cross_entropy_with_logits(labels=tf.cast(x > 1, tf.float32), logits=x)
tf.losses.mean_squared_error(x * x, x, [[1.0], [0.0]]), tf.losses.huber_loss(-x, x), tf.losses.get_total_loss()
tf.losses.softmax_cross_entropy(tf.one_hot(labels, 4), x, 2.0, 0.1), tf.losses.sparse_softmax_cross_entropy(labels, x)
tf.losses.sigmoid_cross_entropy(x > 0, x, reduction=tf.losses.Reduction.SUM), tf.losses.absolute_difference(x * 3, x)
tf.nn.conv2d(images, tf.reshape(tf.range(12.0), [3, 2, 1, 2]), [1, 2, 2, 1], "SAME")
tf.nn.max_pool(images, [1, 2, 2, 1], [1, 2, 2, 1], "SAME"), tf.nn.avg_pool(images, [1, 3, 3, 1], [1, 2, 2, 1], "SAME")
tf.cond(tf.reduce_sum(x) > 0, lambda: tf.exp(x), lambda: x), tf.placeholder_with_default(x * 2, [None, None])
tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.tanh(y) * x), [0, x])
tf.scan(lambda a, y: a * y + 1, x), tf.scan(tf.add, x, x[0], reverse=True), tf.map_fn(lambda y: y[:2] * x[0, 0], x)
tf.case([(x[0, 0] > 1, lambda: x), (x[0, 0] > 0, lambda: 2 * x)], lambda: -x)
tf.cond(x[0, 0] > 0, lambda: [x], lambda: [-x]) + 1, tf.constant(2**40) > 0
tf.zeros(tf.shape(x) * 2), tf.reshape(x, [tf.size(x)]), tf.reshape(x, [tf.reduce_prod(tf.shape(x)), 1])
tf.ones(tf.unstack(tf.shape(x))[::-1]), tf.unstack(x, 2), tf.stack([True, False]), tf.cast(labels, "float")
tf.nn.embedding_lookup([x[0], x[1, :3]], [0, 1, 4, 5]), tf.nn.embedding_lookup([x[0], x[1, :3]], [0, 4, 5], "div")
tf.nn.conv2d_transpose(images, tf.reshape(tf.range(12.0), [3, 2, 2, 1]), [1, 9, 8, 2], [1, 2, 2, 1])
tf.losses.sparse_softmax_cross_entropy(labels[:, None], x, [[1.0], [2.0]])
tf.train.exponential_decay(0.1, 25, 10, 0.5, True), tf.train.piecewise_constant(labels[0], [1, 3], [1.0, 2.0, 3.0])
""".strip().splitlines()


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def expression(tf, text):
    """The dtype, static shape and value of each tensor, and the gradient of a weighted sum of the floats."""
    x, labels = tf.placeholder(tf.float32, [None, 4]), tf.constant([3, 0])
    images = tf.constant(IMAGES)
    found = leaves(eval(text, {"tf": tf, "np": np, "x": x, "labels": labels, "images": images}))
    total = tf.add_n([tf.reduce_sum(tf.sin(tf.cast(y, tf.float32) + at)) for at, y in enumerate(found)])
    gradients = [tf.convert_to_tensor(g) for g in tf.gradients(total, [x, images]) if g is not None]
    values = tf.Session().run([*found, *gradients], {x: X})
    return [[str(value.dtype), value.tolist()] for value in values]


def variable_names(tf):
    def layer():
        with tf.variable_scope(None, "layer"):
            return tf.get_variable("w", [2, 3], regularizer=tf.nn.l2_loss).name

    names = [tf.Variable(1.0).name, tf.Variable([1], name="w").name, tf.get_variable("v", initializer=[1.0]).name]
    with tf.name_scope("ops"), tf.variable_scope("net", initializer=tf.zeros_initializer()) as scope:
        names += [layer(), layer(), tf.Variable(0).name, tf.add(1, 2).name, scope.name]
    with tf.variable_scope("other"), tf.variable_scope(scope, reuse=True):
        names += [layer(), tf.get_variable_scope().name]
    for at, reuse in enumerate([None, True, tf.AUTO_REUSE]):
        for name in ("layer/w", f"new{at}"):
            try:
                with tf.variable_scope("net", reuse=reuse):
                    names.append(tf.get_variable(name, [2, 3]).name)
            except ValueError:
                names.append("refused")
    penalties = tf.get_collection(tf.GraphKeys.REGULARIZATION_LOSSES)
    return [names, [x.name for x in tf.trainable_variables("net")], len(penalties)]


def optimizers(tf):
    w, step = (
        tf.get_variable("w", [2], initializer=tf.constant_initializer([1, -2])),
        tf.train.get_or_create_global_step(),
    )
    loss, train = tf.reduce_sum(tf.square(w) * [1, 3]), tf.train
    steps = [
        train.GradientDescentOptimizer(train.exponential_decay(0.1, step, 2, 0.5)).minimize(loss, step),
        train.MomentumOptimizer(0.05, 0.9, use_nesterov=True).minimize(loss),
        train.AdagradOptimizer(0.1).minimize(loss),
        train.RMSPropOptimizer(0.1, momentum=0.5).minimize(loss),
    ]
    adam, average = train.AdamOptimizer(0.1), train.ExponentialMovingAverage(0.9, step)
    clipped = [(tf.clip_by_value(g, -1, 1), x) for g, x in adam.compute_gradients(loss)]
    steps += [adam.apply_gradients(clipped, global_step=step), average.apply([w])]
    saver = train.Saver()
    with tempfile.TemporaryDirectory() as folder:
        with tf.Session() as sess:
            tf.global_variables_initializer().run()
            for op in steps * 3:
                sess.run(op)
            saver.save(sess, f"{folder}/model", global_step=step)
        with tf.Session() as sess:
            saver.restore(sess, train.get_checkpoint_state(folder).model_checkpoint_path)
            assert train.load_variable(folder, "w").tolist() == w.eval().tolist()
            assert ("w/Adam", [2]) in train.list_variables(folder)
            return sorted([x.name, x.eval().tolist()] for x in tf.global_variables())


def state(tf):
    total = tf.Variable(tf.ones([3]))
    twice, rate = tf.Variable(total.initialized_value() * 2), tf.placeholder_with_default(1.0, [])
    add, scatter = tf.assign_add(total, tf.fill([3], rate)), tf.scatter_add(twice, [0, 0], [1.0, 2.0])
    sess = tf.InteractiveSession()
    tf.global_variables_initializer().run()
    seen = [add.eval(), add.eval({rate: 3}), scatter.eval(), tf.assign(total, [1, 2, 3]).eval()]
    twice.load([7, 8, 9])
    seen.append(twice.eval())
    sess.close()
    return [value.tolist() for value in seen]


def branches(tf):
    p, x = tf.placeholder(tf.bool, []), tf.placeholder(tf.float32, [None])
    found, h = [], x + 1
    for k in (2.0, 3.0):
        h = tf.cond(p, lambda: h * k, lambda: h)  # noqa: B023
        found += [h, tf.while_loop(lambda i: i < k, lambda i: i + 1, [0.0])]  # noqa: B023
    outer, inner, steps = tf.Variable(0.0), tf.Variable(0.0), tf.Variable(0)
    bump = outer.assign_add(1.0)

    def waiting():
        with tf.variable_scope("made"), tf.control_dependencies([bump]):
            tf.add_to_collection("once", 1)
            return tf.get_variable("w", initializer=lambda: tf.constant(4.0), dtype=tf.float32) * 2

    def counted(i, total):
        with tf.control_dependencies([steps.assign_add(1)]):
            return i + 1, total + tf.cond(i > 0, lambda: x[i], lambda: 0.0)

    found += [tf.cond(p, waiting, lambda: 0.0), tf.while_loop(lambda i, _: i < tf.size(x), counted, [0, 0.0])[1]]
    grouped, loss = tf.cond(p, lambda: tf.group(inner.assign_add(1.0)), tf.no_op), tf.square(inner - x[0])
    trained = tf.cond(p, lambda: tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=inner), tf.no_op)
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        feeds = [{p: True, x: [4, 2, 3]}, {p: False, x: [5]}]
        runs = [sess.run(fetch, feed) for feed in feeds for fetch in (*found, grouped, trained)]
        return [*(value.tolist() for value in runs + sess.run([outer, inner, steps])), tf.get_collection("once")]


def idioms(tf):
    x, w, b = tf.placeholder("float", [None]), tf.Variable(1.0), tf.Variable([1.0, 2.0], name="b")
    h, seen, twice = w, tf.Variable(0.0, False), w.initialized_value() * 2
    h += tf.reduce_sum(b) * 2
    clipped = tf.get_variable("c", initializer=2.0, constraint=lambda value: tf.maximum(value, 1.95))
    with tf.variable_scope("x/y"), tf.name_scope("train"):
        with tf.control_dependencies([seen.assign_add(tf.reduce_mean(x))]):
            step = tf.train.AdamOptimizer(0.1).minimize(h * h + clipped, tf.train.get_or_create_global_step())
        tf.get_variable("u", initializer=3.0, regularizer=tf.nn.l2_loss)
    centered = tf.train.RMSPropOptimizer(0.1, centered=True).minimize(h * h, var_list=[[w]])
    template = tf.make_template("t", lambda y: y * tf.get_variable("k", initializer=2.0))
    with tf.variable_scope("got", custom_getter=lambda getter, *args, **kwargs: getter(*args, **kwargs) + 1):
        values = [twice, template(template(w)), tf.get_variable("g", initializer=1.0)]
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        for op in (step, centered, b[0].assign(7.0)):
            sess.run(op, {x: [1, 2]})
        values = sess.run([*values, tf.losses.get_regularization_loss("x/y/u")])
        others = sorted([v.name, v.eval().tolist()] for v in tf.global_variables() if v not in [clipped])
        return [[value.tolist() for value in values], others, clipped.eval().tolist(), x.dtype == tf.float32]


def layers(tf):
    is_training, ones = tf.placeholder(tf.bool, []), tf.constant_initializer([1, -1, 2, 0.5])
    y = tf.layers.conv2d(tf.constant(IMAGES), 2, [2, 1], padding="same", kernel_initializer=ones)
    y = tf.layers.batch_normalization(tf.layers.max_pooling2d(y, 2, 2), momentum=0.5, training=is_training)
    y = tf.layers.batch_normalization(tf.reshape(y, [4, 2]), momentum=0.5, training=is_training)
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        fetches = [y, tf.get_collection(tf.GraphKeys.UPDATE_OPS)]
        found = [sess.run(fetches, {is_training: flag})[0].tolist() for flag in (True, False)]
        return [*found, *([v.name, v.eval().tolist()] for v in tf.global_variables())]


def python_functions(tf):
    calls = []

    def positive(x):
        calls.append(len(x))
        return x[x > 0], np.int64(len(calls))

    x, count, w = tf.placeholder(tf.float32, [None]), tf.Variable(0), tf.Variable(2.0)
    with tf.control_dependencies([tf.assign_add(count, 1)]):
        kept, serial = tf.py_func(positive, [x], [tf.float32, tf.int64])
    pair = tf.py_func(lambda x: np.float32([x.sum(), len(x)]), [kept], tf.float32)
    pair.set_shape([2])
    loss = tf.reduce_sum(tf.matmul(tf.reshape(pair, [1, 2]), tf.ones([2, 1])) * w)
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        fetches = [kept, serial, *tf.gradients(loss, [w])]
        runs = [sess.run(fetches, {x: fed}) for fed in ([1, -1, 2], [1, 1, 2], [1, 1, 3], [-1])]
        return [[[value.tolist() for value in run] for run in runs], calls, int(count.eval())]


def summaries(tf):
    x = tf.placeholder(tf.float32, [None, 4])
    with tf.name_scope("train"):
        first = tf.summary.scalar("mean value", tf.reduce_mean(x))
        tf.summary.scalar("mean value", 2)
    tf.summary.histogram("x", x)
    found = tf.Session().run({"all": tf.summary.merge_all(), "first": [first, x]}, {x: X})
    values = [*tf.Summary.FromString(found["all"]).value, *tf.Summary.FromString(found["first"][0]).value]
    return [[v.tag, v.simple_value, v.histo.min, v.histo.max, v.histo.sum, sum(v.histo.bucket)] for v in values]


PROGRAMS = {text: lambda tf, text=text: expression(tf, text) for text in EXPRESSIONS}
PROGRAMS |= {
    program.__name__: program
    for program in (variable_names, optimizers, state, branches, idioms, layers, python_functions, summaries)
}

if __name__ == "__main__":
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # It has `tf.layers`.
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    lines = []
    for name, program in PROGRAMS.items():
        tf.reset_default_graph()
        lines.append(f"{json.dumps(name)}: {json.dumps(program(tf), separators=',:')}")
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
