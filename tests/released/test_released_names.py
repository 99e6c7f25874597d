"""Every released name exists, and every released call binds as it did."""

import dataclasses
import inspect
import pickle
from pathlib import Path

import pytest
import torch

from primrefs import decomps, opinfos, refs, tools

PACKAGES = {"refs": refs, "decomps": decomps, "opinfos": opinfos, "tools": tools}


def listed(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


NAMES = {line.partition("(")[0]: line.partition("(")[2] for line in listed("names.txt")}
CALLS = [name for name, parameters in NAMES.items() if parameters]


def resolve(name):
    package, *attributes = name.split(".")
    found = PACKAGES[package]
    for attribute in attributes:
        found = getattr(found, attribute)
    return found


def released_parameters(name):
    scope = {"STABLE": refs.STABLE, "ATEN": refs.ATEN, "torch": torch}
    stub = eval(f"lambda {NAMES[name].removesuffix(')')}: None", scope)
    return inspect.signature(stub).parameters


@pytest.mark.parametrize("name", NAMES)
def test_the_name_is_public(name):
    package, exported, *_ = name.split(".")
    assert exported in PACKAGES[package].__all__
    assert resolve(name) is not None


@pytest.mark.parametrize("name", CALLS)
def test_the_call_binds_with_the_same_defaults(name):
    released = released_parameters(name)
    current = inspect.signature(resolve(name)).parameters
    for position, old in enumerate(released.values()):
        new = current[old.name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), old.name
        if old.kind != old.KEYWORD_ONLY:
            assert list(current).index(old.name) == position, old.name
        if old.default is ...:
            assert new.default is not new.empty, old.name
        elif old.default is not old.empty:
            assert (type(new.default), new.default) == (type(old.default), old.default), old.name
    # A parameter that was added since must be optional.
    inspect.signature(resolve(name)).bind(
        **{
            p.name: None
            for p in released.values()
            if p.default is p.empty and p.kind != p.VAR_POSITIONAL
        }
    )


@pytest.mark.parametrize("name", [name for name in CALLS if name.split(".")[-1][0].isupper()])
def test_a_class_keeps_its_fields(name):
    assert set(released_parameters(name)) <= {f.name for f in dataclasses.fields(resolve(name))}


@pytest.mark.parametrize("name", [n for n in CALLS if n.startswith("refs.") and n.islower()])
def test_a_ref_is_a_plain_function_that_pickles(name):
    ref = resolve(name)
    assert inspect.isfunction(ref)
    assert f"refs.{ref.__name__}" == name
    assert pickle.loads(pickle.dumps(ref)) is ref


def test_the_presets_are_values():
    assert (refs.STABLE.clamp_tie, refs.ATEN.clamp_tie) == ("input", "aten")
    assert refs.Semantics() == refs.STABLE != refs.ATEN
    for preset in (refs.STABLE, refs.ATEN):
        assert pickle.loads(pickle.dumps(preset)) in {preset}
        for tie in ("input", "min_norm", "aten"):
            assert dataclasses.replace(preset, clamp_tie=tie).clamp_tie == tie


def test_the_default_table_asks_the_same_of_a_backend():
    """A backend may have just these primitives, so even one more would break it."""
    assert sorted(map(str, refs.PRIMITIVES)) == listed("primitives.txt")
    assert sorted(map(str, decomps.table())) == listed("table.txt")


def test_every_op_keeps_its_name():
    assert set(listed("ops.txt")) <= {op.name for op in opinfos.op_db}
    assert all(op.spec.name == op.name for op in opinfos.op_db)
    assert decomps.table(listed("ops.txt")).keys() <= decomps.table().keys()
    assert all(decomps.table([op]) for op in listed("ops.txt"))


def test_a_registration_is_undone_by_remove_or_by_its_block():
    def entry():
        relu = torch.ops.aten.relu.default
        return torch._decomp.get_decompositions([relu])[relu]

    stock = entry()
    registration = decomps.register(["relu"])
    registered = entry()
    registration.remove()
    assert registered is not stock is entry()
    with decomps.register(["relu"]) as registration:
        assert entry() is not stock
        assert callable(registration.remove)
    assert entry() is stock


def test_the_compile_backend_keeps_its_name():
    assert "primrefs" in torch.compiler.list_backends()


@pytest.mark.slow
def test_a_backend_has_torchs_gradients_by_default():
    x = torch.full((2,), -torch.inf, requires_grad=True)
    backend = decomps.backend(lambda graph, inputs: graph)
    torch.compile(lambda x: x.logsumexp(0), backend=backend)(x).backward()
    assert x.grad.isnan().all()
