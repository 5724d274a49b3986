"""Lets the library read Python's frames without the GIL, for the stacks of the profile and the checks."""

import ctypes
import sys
import types

from . import _bindings as c
from . import _native

# For each release: where a thread's state has its frame, and a `_PyCFrame` if that comes between; then
# where a frame has its code, its caller and its instruction.
_OFFSETS = {
    (3, 10): (24, None, 32, 24, 96),
    (3, 11): (56, 8, 32, 48, 56),
    (3, 12): (56, 0, 0, 8, 56),
    (3, 13): (72, None, 0, 8, 56),
    (3, 14): (72, None, 0, 8, 56),
}
_WORD = 8


def follow() -> None:
    """In an interpreter that is not a known one, stacks stay native."""
    if layout := _layout():
        _native.library.couloir_python_follow_frames(ctypes.byref(layout))


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _function(name: str) -> int | None:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value


def _layout() -> ctypes.Structure | None:
    """How to read frames without the GIL, if this interpreter is a known one and its own frame bears that out."""
    offsets = _OFFSETS.get(sys.version_info[:2])
    if not offsets or sys.implementation.name != "cpython" or object.__basicsize__ != 2 * _WORD:
        return None
    thread_frame, c_frame_frame, frame_code, frame_previous, frame_instruction = offsets
    is_old = sys.version_info < (3, 11)
    here = sys._getframe()
    code, instructions = here.f_code, types.CodeType.__basicsize__
    # Since 3.11 a frame object has the interpreter's frame in its second field.
    frame, caller = (id(each) if is_old else _word(id(each) + 3 * _WORD) for each in (here, here.f_back))
    fields = {_word(id(code) + offset): offset for offset in range(0, instructions, _WORD)}
    # These are read in place, since inside `_word` the innermost frame is another.
    innermost = ctypes.c_size_t.from_address(
        ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThreadState_Get", ctypes.pythonapi))() + thread_frame
    ).value
    if c_frame_frame is not None:
        innermost = ctypes.c_size_t.from_address(innermost + c_frame_frame).value
    name, file = id(getattr(code, "co_qualname", code.co_name)), id(code.co_filename)
    if is_old:
        offset = 2 * ctypes.c_int.from_address(frame + frame_instruction).value
    else:
        offset = _word(frame + frame_instruction) - id(code) - instructions
    if not (
        innermost == frame
        and _word(frame + frame_code) & ~3 == id(code)
        and _word(frame + frame_previous) == caller
        and 0 <= offset < len(code.co_code)
        and {name, file} <= fields.keys()
    ):
        return None
    layout: ctypes.Structure = c.couloir_python_layout(
        this_thread=_function("PyGILState_GetThisThreadState"),
        line_at=_function("PyCode_Addr2Line"),
        read_char=_function("PyUnicode_ReadChar"),
        code_type=id(types.CodeType),
        thread_frame=thread_frame,
        has_c_frame=c_frame_frame is not None,
        c_frame_frame=c_frame_frame or 0,
        frame_code=frame_code,
        frame_previous=frame_previous,
        frame_instruction=frame_instruction,
        has_instruction_index=is_old,
        code_name=fields[name],
        code_file=fields[file],
        code_instructions=0 if is_old else instructions,
        ascii_text="".__sizeof__() - 1,
    )
    return layout
