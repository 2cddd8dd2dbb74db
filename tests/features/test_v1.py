"""`fusedflow.v1`, against results that were recorded from TensorFlow 2.22.1."""

import json
import re

import numpy as np
import pytest
from v1_programs import PROGRAMS, RESULTS, leaves

import fusedflow as ff
import fusedflow.v1 as tf

EXPECTED = json.loads(RESULTS.read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def empty_graph():
    tf.reset_default_graph()


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_tensorflows(name):
    if name == "summaries":
        pytest.importorskip("tensorboard")
    for found, expected in zip(PROGRAMS[name](tf), EXPECTED[name], strict=True):
        assert repr(found).count("[") == repr(expected).count("[")
        assert leaves(found) == [pytest.approx(x, 2e-5, 2e-5) if type(x) is float else x for x in leaves(expected)]


def test_a_seed_repeats_its_draws_in_each_session():
    free = tf.random_uniform([3])
    tf.set_random_seed(1)
    draws = [tf.random_normal([3]), tf.random_normal([3]), tf.random_shuffle(tf.range(20)), free]
    first, second = tf.Session(), tf.Session()
    runs = [[x.tolist() for x in sess.run(draws)] for sess in (first, second, first)]
    assert runs[0][:3] == runs[1][:3]
    assert len({str(x) for x in (*runs[0], runs[1][3], *runs[2])}) == 9


def test_each_draw_in_a_branch_or_a_loop_is_new():
    tf.set_random_seed(1)
    yes = tf.constant(True)
    draws = [tf.cond(yes, lambda: tf.random_normal([3]), lambda: tf.zeros([3])) for _ in range(2)]
    start = [0, tf.zeros([3]), tf.zeros([3])]
    draws += tf.while_loop(lambda i, *_: i < 2, lambda i, new, _: (i + 1, tf.random_normal([3]), new), start)[1:]
    assert len(set(np.ravel(tf.Session().run(draws)))) == 12


def test_what_a_branch_makes_cannot_run_outside_it():
    made = []
    tf.cond(tf.constant(False), lambda: made.append(tf.constant(1.0)) or made[0], lambda: 0.0)
    with pytest.raises(ff.errors.InvalidArgumentError, match="runs only there"):
        tf.Session().run(made[0] + 1)


def test_a_checkpoint_may_be_named_by_its_folder(tmp_path):
    variable = tf.Variable(3)
    with tf.Session() as sess:
        variable.initializer.run()
        tf.train.Saver().save(sess, f"{tmp_path}/")
    assert tf.train.load_variable(tf.train.latest_checkpoint(tmp_path), variable.name) == 3


def test_initial_values_and_dropout_have_the_right_spread():
    kinds = [
        None,
        tf.glorot_normal_initializer,
        tf.truncated_normal_initializer(stddev=2),
        tf.initializers.he_uniform(),
    ]
    made = [tf.get_variable(f"v{at}", [300, 100], initializer=kind) for at, kind in enumerate(kinds)]
    is_training = tf.placeholder(tf.bool, [])
    dropped = tf.layers.dropout(tf.ones([30_000]), 0.2, training=is_training)
    with tf.Session() as sess:
        tf.global_variables_initializer().run()
        values = sess.run([*made, dropped], {is_training: True})
        assert (dropped.eval({is_training: False}) == 1).all()
    assert [x.std() for x in values] == pytest.approx([200**-0.5, 200**-0.5, 1.759, 150**-0.5, 0.5], rel=0.03)
    assert abs(values[2]).max() <= 4
    assert {x.dtype for x in values} == {np.dtype(np.float32)}


def test_mistakes_name_the_users_line():
    x = tf.placeholder(tf.float32, [None, 4])
    for mistake, message in (
        (lambda: tf.split(x, [2, 3], 1), "do not make up"),
        (lambda: tf.matmul(x, tf.ones([4, 4], tf.int32)), "one dtype"),
        (lambda: tf.zeros([tf.placeholder(tf.int32, [])]), "decides a shape"),
        (lambda: tf.get_variable("w", x.shape), "whole shape"),
        (lambda: tf.losses.mean_squared_error(x, x, [1.0, 2.0, 3.0, 4.0]), "axes"),
        (lambda: x.set_shape([3, 5]), "do not agree"),
        (lambda: tf.Session().run(tf.gather(x, -1), {x: np.ones((2, 4))}), "not in"),
        (lambda: tf.Session().run(tf.py_func(lambda: 1.0, [], tf.float32)), "declared"),
    ):
        with pytest.raises(ff.errors.FusedFlowError, match=message) as caught:
            mistake()
        assert "test_v1.py" in str(caught.value)


def test_numpy_code_outside_is_still_eager():
    tf.constant(1.0)
    assert ff.grad(lambda x: x * x)(3.0) == 6
    assert (ff.constant(2.0) * 2).numpy() == 4


def test_the_manual_lists_names_that_exist():
    page = (RESULTS.parents[2] / "docs/tensorflow.md").read_text(encoding="utf-8")
    rows = re.findall(r"`(tf[.\w]*)` \| `(.*)` \|", page.partition("## Names")[2])
    assert len(rows) == 9
    for module, names in rows:
        assert set(names.split()) <= set(dir(eval(module)))
