"""Writes ctypes bindings for C headers: their numeric constants, their structs, and their calls."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The parser knows no system header, so these names are declared to it as if they were all `int`.
_STANDARD = {"bool": "c_bool", "size_t": "c_size_t", **{f"{name}_t": f"c_{name}" for name in _INTEGERS}}
_BUILT_IN = {"void": "None", "char": "c_char", "int": "c_int", "double": "c_double"}


def source(headers: Sequence[Path]) -> str:
    text = _preprocess(headers)
    constants = re.findall(r"^#define (COULOIR_\w+) (-?\d+)[ul]*$", text, re.MULTILINE)
    prelude = "".join(f"typedef int {name};" for name in _STANDARD)
    declarations = CParser().parse(prelude + re.sub(r"^#.*", "", text, flags=re.MULTILINE)).ext[len(_STANDARD) :]
    lines = ["# Generated from the C headers by make_bindings.py.", "from ctypes import *", "SIGNATURES = {}"]
    lines += [f"{name} = {value}" for name, value in constants]
    return "\n".join([*lines, *_declare(declarations), ""])


def _preprocess(headers: Sequence[Path]) -> str:
    with tempfile.TemporaryDirectory() as empty:
        for name in ("stdbool.h", "stddef.h", "stdint.h"):
            Path(empty, name).touch()
        command = ["cc", "-E", "-P", "-dD", "-std=c99", "-nostdinc", f"-I{empty}", "-xc", "-"]
        command += [f"-include{header}" for header in headers]
        return subprocess.run(command, input="", stdout=subprocess.PIPE, text=True, check=True).stdout


def _declare(declarations: Sequence[Any]) -> Iterator[str]:
    for each in declarations:
        inner = each.type.type
        if isinstance(each.type, c_ast.FuncDecl):
            arguments = [_ctype(argument.type) for argument in each.type.args.params]
            listed = ", ".join(argument for argument in arguments if argument != "None")
            yield f"SIGNATURES[{each.name!r}] = {_ctype(inner)}, [{listed}]"
        elif isinstance(inner, c_ast.Struct):
            fields = ", ".join(f"({field.name!r}, {_ctype(field.type)})" for field in inner.decls or ())
            yield f"class {each.name}(Structure): _fields_ = [{fields}]"
        else:
            yield f"{each.name} = {_ctype(each.type)}"


def _ctype(node: Any) -> str:
    if isinstance(node, c_ast.ArrayDecl):
        return f"{_ctype(node.type)} * {node.dim.value}"
    if isinstance(node, c_ast.PtrDecl):
        target = "None" if isinstance(node.type, c_ast.FuncDecl) else _ctype(node.type)
        return {"None": "c_void_p", "c_char": "c_char_p"}.get(target, f"POINTER({target})")
    (name,) = node.type.names
    return (_STANDARD | _BUILT_IN).get(name, str(name))
