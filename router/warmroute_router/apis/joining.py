"""Joins the parts of a long string while other threads run.

`str.join` would hold them up for the whole copy. So would `+=`, whenever the string has to move or to widen. Python's C
interface can instead fill a new string part by part, for as long as nothing else refers to it.
"""

from ctypes import PYFUNCTYPE, c_ssize_t, c_uint32, c_void_p, cast, py_object, pythonapi

import numpy as np

_new_string = PYFUNCTYPE(c_void_p, c_ssize_t, c_uint32)(("PyUnicode_New", pythonapi))
_copy_characters = PYFUNCTYPE(c_ssize_t, c_void_p, c_ssize_t, py_object, c_ssize_t, c_ssize_t)(
    ("PyUnicode_CopyCharacters", pythonapi)
)
_let_go = PYFUNCTYPE(None, c_void_p)(("Py_DecRef", pythonapi))


def join_in_turns(parts: list[str]) -> str:
    address = _new_string(sum(map(len, parts)), max(map(_highest_code_point, parts), default=0))
    try:
        at = 0
        for part in parts:
            at += _copy_characters(address, at, part, 0, len(part))
        whole: str = cast(address, py_object).value
        return whole
    finally:
        _let_go(address)


def _highest_code_point(text: str) -> int:
    """Python gives equal strings the same width, so this must not be too high either."""
    return 0x7F if text.isascii() else int(np.frombuffer(text.encode("utf-32-le"), "<u4").max())
