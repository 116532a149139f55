import ast
import pickle
import traceback

import pytest

from pypto import error
from pypto.error import FeError, ParserError, PassError, PyptoError, PyptoGeneralError, boundary
from pypto.language.element import Element
from pypto.language.symbolic import SymbolicScalar


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        (TypeError("a"), "ErrCode: F00001, TypeError: a"),
        (ValueError("a"), "ErrCode: F00002, ValueError: a"),
        (RuntimeError("a"), "ErrCode: F00003, RuntimeError: a"),
        (UnboundLocalError("a"), "ErrCode: F00004, UnboundLocalError: a"),
        (NotImplementedError("a"), "ErrCode: F00005, NotImplementedError: a"),
        (KeyError("a"), "ErrCode: F00006, KeyError: 'a'"),
        (IndexError("a"), "ErrCode: F00008, IndexError: a"),
        (AssertionError("a"), "ErrCode: F0FFFF, AssertionError: a"),
        ("a", "ErrCode: F0FFFF, a"),
        (PassError(TypeError("a")), "ErrCode: F00001, TypeError: a"),
    ],
)
def test_the_code_follows_the_cause(cause, text):
    assert str(FeError(cause)) == str(ParserError(None, cause)) == str(PyptoError.of(cause)) == text


def test_errors_survive_pickling():
    again = pickle.loads(pickle.dumps(ParserError(ast.Break(), ValueError("a"))))
    assert (type(again), type(again.node)) == (ParserError, ast.Break)
    assert str(again) == "ErrCode: F00002, ValueError: a"


def divides_by_zero():
    return "é", SymbolicScalar("n") // 0


def escaping(function, *args):
    with pytest.raises(PyptoError) as caught:
        boundary(FeError)(function)(*args)
    return caught.value


def test_an_error_quotes_the_users_line():
    caught = escaping(divides_by_zero)
    assert type(caught) is FeError
    assert str(caught).splitlines() == [
        "ErrCode: F00002, ValueError: division by zero in (n/0)",
        f"{__file__}:{divides_by_zero.__code__.co_firstlineno + 1}:",
        '    return "é", SymbolicScalar("n") // 0',
        "                ^^^^^^^^^^^^^^^^^^^^^^^^",
    ]


def test_a_traceback_has_only_the_users_frames():
    caught = escaping(divides_by_zero)
    frames = traceback.extract_tb(caught.__traceback__)
    assert [frame.name for frame in frames] == ["escaping", "divides_by_zero"]
    assert error._PACKAGE_DIR not in "".join(traceback.format_exception(caught))


def test_an_error_of_the_call_itself_quotes_the_call():
    assert "boundary(FeError)(function)(*args)" in str(escaping(Element, None, 1))


def test_our_errors_keep_their_class_and_are_located_once():
    caught = escaping(boundary(PassError)(divides_by_zero))
    assert type(caught) is PassError and str(caught).count(__file__) == 1


def test_the_users_own_cause_stays():
    def chained():
        raise ValueError("outer") from KeyError("inner")

    assert isinstance(escaping(chained).__cause__, KeyError)


def test_without_source_the_position_remains():
    caught = escaping(exec, compile("\n1 / 0", "<made up>", "exec"), {})
    assert str(caught).endswith("\n<made up>:2:")


def test_a_decorated_function_says_what_failed():
    with pytest.raises(PyptoGeneralError, match=r"(?s)zero.*Failed to run 'divides_by_zero'\."):
        error._catch_and_wrap_error("run")(divides_by_zero)()


def test_a_block_reports_the_line_within_it():
    class Block:
        def __enter__(self):
            pass

        @boundary(FeError)
        def __exit__(self, kind, exception, steps):
            raise exception

    with pytest.raises(FeError, match="division by zero") as caught, Block():
        divides_by_zero()
    assert error._PACKAGE_DIR not in "".join(traceback.format_exception(caught.value))
    assert caught.value.span.line == divides_by_zero.__code__.co_firstlineno + 1
