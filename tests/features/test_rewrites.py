"""`ff.rewrite`, and `check_rewrite`."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same, normal, run_python
from test_plugins import install

import fusedflow as ff
from fusedflow.testing import check_rewrite, load_plugin

X, MATRIX = normal(5), normal(5, 5) + 5 * np.eye(5)
SOLVE = ff.rewrite(lambda a, b: np.linalg.inv(a) @ b, np.linalg.solve, "solve", example=[MATRIX, X])
ONE_EXP = ff.rewrite(lambda a, b: np.exp(a) * np.exp(b), lambda a, b: np.exp(a + b), "one exp")
DOUBLE = ff.rewrite(lambda x: np.sum(2 * x + x), lambda x: 3 * np.sum(x) if x.size > 2 else None, "triple")


def loaded(*rewrites):
    hook = ff.hookimpl(lambda register: [register(rewrite) for rewrite in rewrites] and None)
    return load_plugin(SimpleNamespace(fusedflow_register_rewrites=hook))


def in_a_loop(x):
    for _ in range(5000):
        x = np.exp(-x) * np.exp(-x * x)
    return x


@pytest.mark.parametrize(
    ("function", "fired"),
    [
        (lambda x: np.linalg.inv(MATRIX + x) @ x, {"solve": 1}),
        (lambda x: np.linalg.inv(MATRIX + x).T @ x, {}),
        (lambda x: np.exp(x[:, None]) * np.exp(x) + np.exp(x + 1) * np.exp(x.sum()), {"one exp": 2}),
        (lambda x: np.exp(x.astype("f4")) * np.exp(x), {}),
        (in_a_loop, {"one exp": 1}),
        (lambda x: np.sum(x + x * 2), {"triple": 1}),
        (lambda x: np.sum(x[:2] + x[:2] * 2) + np.sum(3 * x + x) + np.sum(2 * x + x[::-1]), {}),
        (lambda x: np.sum(2 * (y := MATRIX * x) + y, axis=0), {}),
        (lambda x: x**2 / 4, {"a constant power": 1, "division by a power of two": 1}),
    ],
)
def test_a_rewrite_fires_only_where_its_pattern_is(function, fired):
    compiled = ff.function(function, strict=True)
    compiled(X)
    with loaded(SOLVE, ONE_EXP, DOUBLE):
        report = compiled.explain(X)
        assert report.rewrites == fired
        assert all(name in str(report) for name in fired)
        assert_same(compiled(X), function(X), rtol=1e-6 if "f4" in function.__code__.co_consts else 1e-13)


def test_the_checker():
    for rewrite in (SOLVE, ONE_EXP, DOUBLE, ff.rewrite(lambda x: np.sqrt(x**2), np.abs, "size")):
        check_rewrite(rewrite)
    for pattern, replacement, message in (
        (lambda x: np.sqrt(x * x), lambda x: x + 1, "changes values"),
        (lambda x: np.sqrt(x * x), ff.stop_gradient, "changes gradients"),
        (lambda x: np.linalg.eigh(np.diag(x))[0], np.sort, "does not fire"),
    ):
        with pytest.raises(AssertionError, match=f"'wrong' {message}"):
            check_rewrite(ff.rewrite(pattern, replacement, "wrong"))


def test_rewrites_that_undo_each_other_end():
    back = ff.rewrite(ONE_EXP.replacement, ONE_EXP.pattern, "two exps")
    with loaded(ONE_EXP, back):
        assert_same(ff.function(lambda x: np.exp(x + 1))(X), np.exp(X + 1), rtol=1e-14)


def test_bad_rewrites_are_named():
    with pytest.raises(ValueError, match="'idle' must compute"), loaded(ff.rewrite(lambda x, y: -x, np.add, "idle")):
        pass
    with loaded(ff.rewrite(np.sin, lambda x: x[9], "broken", example=[X])), pytest.raises(IndexError) as caught:
        ff.grad(lambda x: np.sin(x).sum() ** 2)(X)
    assert "in the rewrite 'broken', applied at" in caught.value.__notes__[-1]


def test_an_installed_rewrite_needs_no_import(tmp_path):
    text = """
        import numpy as np, fusedflow as ff

        @ff.hookimpl
        def fusedflow_register_rewrites(register):
            register(ff.rewrite(lambda x: -(-x), lambda x: x, "double negation"))
    """
    install(tmp_path, "signs", [], text=text)
    (tmp_path / "signs-1.2.dist-info/entry_points.txt").write_text("[fusedflow.rewrites]\nsigns = signs_ops\n")
    code = "import numpy as np, fusedflow as ff; print(ff.function(lambda x: -(-x) + 1).explain(np.ones(2)).rewrites)"
    assert run_python(code, PYTHONPATH=tmp_path) == "{'double negation': 1}"
