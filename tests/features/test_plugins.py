"""Discovery, with distributions that are laid out on disk as pip would."""

import re
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from helpers import IS_WINE, run_python

import fusedflow as ff
from fusedflow.testing import load_plugin

PLUGIN = """
    import fusedflow as ff, scipy.special
    print("imported", __name__)
    ops = [ff.elementwise_op(lambda x: 2 * x, name=name, implements={implements}) for name in {names}]

    @ff.hookimpl
    def {hook}(register):
        for op in ops:
            register(op)
        {last}
"""


def install(folder, name, names, hook="fusedflow_register_ops", implements=None, last="pass", text=None):
    source = text or PLUGIN.format(names=names, hook=hook, implements=implements, last=last)
    (folder / f"{name}_ops.py").write_text(textwrap.dedent(source))
    (info := folder / f"{name}-1.2.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[fusedflow]\n{name} = {name}_ops\n")


def test_plugins_load_lazily_and_can_be_turned_off(tmp_path):
    install(tmp_path, "good", ["twice"], implements="scipy.special.dawsn")
    code = """
        import numpy as np, scipy.special, fusedflow as ff
        print(ff.function(np.negative)(np.ones(1)))
        print(ff.function(lambda x: scipy.special.dawsn(x))(np.ones(1)).round(2))
        print(ff.plugins.twice(4.0).numpy() if dir(ff.plugins) else "no plugins")
    """
    assert run_python(code, PYTHONPATH=tmp_path) == "[-1.]\nimported good_ops\n[2.]\n8.0"
    assert run_python(code, PYTHONPATH=tmp_path, FUSEDFLOW_PLUGINS=0) == "[-1.]\n[0.54]\nno plugins"
    assert "good 1.2 (twice)" in run_python(None, "-m", "fusedflow", "info", PYTHONPATH=tmp_path)


def test_a_faulty_plugin_gives_a_warning_and_nothing_else(tmp_path):
    install(tmp_path, "a_good", ["twice"])
    install(tmp_path, "broken", [], text="import no_such_module")
    install(tmp_path, "exits", [], text="raise SystemExit(3)")
    install(tmp_path, "halfway", ["half"], implements="scipy.special.dawsn", last="raise OSError('no licence')")
    install(tmp_path, "misspelt", ["lost"], hook="fusedflow_register_op")
    install(tmp_path, "repeats", ["fresh", "twice"])
    install(tmp_path, "shadows", ["add"])
    install(tmp_path, "wrong_kind", ["fine"], last="register(len)")
    install(tmp_path, "z_good", ["double"])
    code = """
        import warnings, scipy.special, fusedflow as ff
        with warnings.catch_warnings(record=True) as caught:
            names = {"twice", "double", "half", "lost", "fresh", "fine", "add"} & set(dir(ff.plugins))
        untouched = scipy.special.dawsn(ff.constant(1.0)).round(2)
        print("found", *sorted(names), ff.plugins.double(2.0).numpy(), untouched.numpy())
        for warning in caught:
            print(warning.message)
    """
    printed = run_python(code, PYTHONPATH=tmp_path)
    assert "found double twice 4.0 0.54" in printed
    causes = dict(re.findall(r"of (\w+) 1.2 was not loaded. (.*)", printed))
    expected = {"broken": "no_such_module", "exits": "SystemExit", "halfway": "no licence", "shadows": "'add'"}
    expected |= {"misspelt": "fusedflow_register_op", "repeats": "'twice' is already", "wrong_kind": "takes an op"}
    assert causes.keys() == expected.keys()
    assert all(expected[name] in cause for name, cause in causes.items())


def test_a_plugin_for_one_test():
    op = ff.elementwise_op(lambda x: x + 1, name="successor")
    plugin = types.ModuleType("plugin")
    plugin.fusedflow_register_ops = ff.hookimpl(lambda register: register(op))
    with load_plugin(plugin):
        assert ff.plugins.successor is op
    with pytest.raises(AttributeError, match="no plugin has an op named 'successor'"):
        _ = ff.plugins.successor
    with pytest.raises(ValueError, match="no function fusedflow_register_ops"), load_plugin(types.ModuleType("empty")):
        pass


def test_an_implemented_ufunc_keeps_its_conventions(monkeypatch):
    monkeypatch.setitem(ff._frontend.tracing.dispatch.NUMPY_FUNCTIONS, scipy.special.exp10, None)
    ff.elementwise_op(lambda x: 10.0**x, implements=scipy.special.exp10)
    out = np.zeros(2, np.float32)
    ff.function(lambda x, out: scipy.special.exp10(x, out=out, where=x > 1))(np.array([1, 2], np.float32), out)
    assert out.tolist() == [0, 100]


@pytest.mark.skipif(IS_WINE, reason="Wine 8 lacks CopyFile2, which pip calls")
def test_the_guide_leads_to_an_installed_and_checked_plugin(tmp_path):
    """Its files are written as they stand. The package goes to a folder of its own, not into this environment."""
    guide = (Path(__file__).parents[2] / "docs/plugin-guide.md").read_text(encoding="utf-8")
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    for name, text in re.findall(r"```\w+ title=(\S+)\n(.*?)```", guide, re.DOTALL):
        (project / name).write_text(text)
    run_python(None, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, project)
    (project / "fusedflow_mish.py").unlink()
    assert "3 passed" in run_python(None, "-m", "pytest", "-p", "no:cacheprovider", project, PYTHONPATH=site)
    assert "fusedflow-mish 0.1.0 (mish, smooth, gated, " in run_python(None, "-m", "fusedflow", "info", PYTHONPATH=site)


def test_a_plugin_that_uses_another_may_be_imported_first(tmp_path):
    install(tmp_path, "base", ["twice"])
    source = PLUGIN.format(names=["again"], hook="fusedflow_register_ops", implements=None, last="pass")
    install(tmp_path, "upon", [], text=source.replace('print("imported", __name__)', "ff.plugins.twice"))
    code = "import upon_ops, fusedflow as ff; print(ff.plugins.again.name)"
    assert run_python(code, PYTHONPATH=tmp_path, PYTHONWARNINGS="error").endswith("again")
