"""Every import, signature, flag and state key of the last release is still there."""

import json
from pathlib import Path

import released_interface

RELEASED = json.loads((Path(__file__).parents[1] / "data/released_interface.json").read_text())


def breaks(before, now):
    """The parameters for which a call that worked would not work in the same way."""
    before, now = before.split(), now.split()
    positional = [p for p in before if p[0] != "*"]
    faults = [p for p, q in zip(positional, [*now, *[""] * len(before)], strict=False) if p != q]
    faults += [p for p in before if p[0] == "*" and p not in now and p[1:] not in now]
    return faults + [p for p in now if "=" not in p and p not in before]


def test_a_moved_removed_or_newly_required_parameter_is_a_break():
    assert breaks("a b=1 *c=2", "a b=1 d=0 *c=2 *e=3") == []
    assert breaks("a b=1 *c=2", "a d=0 b=1 *e") == ["b=1", "*c=2", "*e"]


def test_imports_and_signatures():
    now = released_interface.signatures()
    assert [name for name in RELEASED["signatures"] if name not in now] == []
    faults = {name: breaks(before, now[name]) for name, before in RELEASED["signatures"].items()}
    assert {name: fault for name, fault in faults.items() if fault} == {}


def test_commands_and_flags():
    now = released_interface.flags()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(now[command]), command


def test_state_keys():
    assert released_interface.state_keys() == RELEASED["state_keys"]
