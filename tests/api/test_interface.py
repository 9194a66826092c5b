"""What an editor shows of the public interface: its types, its docstrings and their examples."""

import dataclasses
import doctest
import inspect
import re
import typing

import pytest

import dcgemm
from dcgemm.api.types import CallOptions
from dcgemm.core.options import Options

NAMES = [name for name in dcgemm.__all__ if name != "__version__"]
METHODS = {
    f"{kind.__name__}.{name}": member
    for kind in (dcgemm.Job, dcgemm.Result, dcgemm.Verdict, dcgemm.View)
    for name, member in vars(kind).items()
    if not name.startswith("_") and inspect.isfunction(member) and name not in NAMES
} | {"View.transpose": dcgemm.View.transpose}
FUNCTIONS = {name: x for name in NAMES if inspect.isfunction(x := getattr(dcgemm, name))} | METHODS


def test_the_typed_options_are_the_declared_ones():
    assert CallOptions.__optional_keys__ == {field.name for field in dataclasses.fields(Options)}


@pytest.mark.parametrize("name", ["device", "precision", "method", "missing"])
def test_the_typed_choices_are_the_accepted_ones(name):
    literal, _ = typing.get_args(CallOptions.__annotations__[name])
    with pytest.raises(ValueError, match="expected") as refusal:
        Options.parse({name: "?"})
    assert tuple(re.findall(r"'(\w+)'", str(refusal.value))) == typing.get_args(literal)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_parameter_is_typed_and_described(name):
    parameters = dict(inspect.signature(FUNCTIONS[name]).parameters)
    parameters.pop("self", None)
    _, _, section = inspect.getdoc(FUNCTIONS[name]).partition("Parameters\n----------\n")
    headings = re.findall(r"^\S.*", section.partition("\n\n")[0], re.MULTILINE)
    assert re.findall(r"\w+", " ".join(headings)) == list(parameters)
    untyped = {name for name, given in parameters.items() if given.annotation in (typing.Any, given.empty)}
    assert untyped <= {"key"}  # which may be anything


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(dcgemm, name), globs={}):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0
