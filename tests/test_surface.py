"""What a release has promised stays."""

import pytest
import surface


def test_nothing_that_was_promised_is_gone_or_changed():
    assert surface.broken(surface.promised(), surface.live()) == []


def test_nothing_becomes_public_unnoticed():
    assert surface.live() == surface.promised(), "if that is meant, run `make generate`"


@pytest.mark.parametrize(
    ("new", "keeps"),
    [
        ("x dim=0 :out=None", True),
        ("x dim=0 mode=1 :out=None :name=''", True),
        ("input dim=0 :out=None", False),
        ("x dim=1 :out=None", False),
        ("x mode=1 dim=0 :out=None", False),
        ("x dim=0", False),
        ("x dim=0 :out=None :name", False),
    ],
)
def test_a_change_that_would_break_a_call_is_told_from_an_addition(new, keeps):
    assert surface.keeps(["x", "dim=0", ":out=None"], new.split()) == keeps
