"""Every public name has a docstring, which describes its arguments and whose examples run."""

import doctest
import inspect
import pickle
import pydoc

import pytest

import rankone
from rankone._docstrings import arguments_from, entries, section
from rankone._optimizer.base import Options

EXPORTED = {
    name: value
    for module in (rankone, rankone.potentials)
    for name in module.__all__
    if callable(value := getattr(module, name))
}
# Results, which nobody constructs, and whose attributes need no example.
RESULTS = {"StepCounts", "Decomposition"}
OPTIMIZERS = [
    cls
    for cls in EXPORTED.values()
    if inspect.isclass(cls) and issubclass(cls, rankone.Optimizer) and cls is not rankone.Optimizer
]
METHODS = {
    f"{owner.__name__}.{name}": getattr(owner, name)
    for cls in filter(inspect.isclass, EXPORTED.values())
    for owner in cls.__mro__
    if owner.__module__.startswith("rankone")
    for name, member in vars(owner).items()
    if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, classmethod))
}
PUBLIC = EXPORTED | METHODS


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - RESULTS - {"Optimizer"}))
def test_the_described_arguments_are_the_signatures(name):
    public = PUBLIC[name]
    assert inspect.getdoc(public)
    arguments = set(inspect.signature(public).parameters) - {"self"}
    described = set(entries(public))
    if public.__module__.startswith("rankone.potentials"):
        described |= arguments & set(entries(rankone.potentials.Potential, "Keyword Args"))
    assert described == arguments


@pytest.mark.parametrize("cls", OPTIMIZERS, ids=lambda cls: cls.__name__)
def test_help_describes_an_optimizer_in_full(cls):
    assert set(entries(cls, "Keyword Args")) == Options.__annotations__.keys() - entries(cls)
    shown = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    for part in ("params: A module", "weight_decay: A step", "state_dtype (", "References:"):
        assert part in shown


@pytest.mark.parametrize("cls", OPTIMIZERS, ids=lambda cls: cls.__name__)
def test_a_pickle_names_an_optimizer_by_its_public_module(cls):
    assert pickle.dumps(cls, protocol=0).startswith(
        f"crankone.optimizers\n{cls.__name__}\n".encode()
    )


@pytest.mark.parametrize("name", sorted(EXPORTED.keys() - RESULTS))
def test_a_class_or_function_has_an_example(name):
    assert ">>>" in section(EXPORTED[name], "Examples")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [k for k, v in PUBLIC.items() if ">>>" in (v.__doc__ or "")])
def test_an_example_prints_what_it_shows(name, scope):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert failed == 0 < attempted


def test_a_class_keeps_its_own_descriptions_and_borrows_the_rest():
    def source(a, b, unused):
        """Lends.

        Args:
            a: The lent a,
                on two lines.
            b: The lent b.
            unused: Not the borrower's.
        """

    @arguments_from(source)
    class Borrower:
        """Borrows.

        Args:
            b: Its own b.
        """

        def __init__(self, a, b):
            pass

    expected = "Borrows.\n\nArgs:\n    a: The lent a,\n        on two lines.\n    b: Its own b."
    assert Borrower.__doc__ == expected
    assert arguments_from(source)(type("Stripped", (), {})).__doc__ is None
