"""Prints every fact that the public headers fix, one "name: value" line each, as clang sees them.

Usage: describe_headers.py INCLUDE_DIR HEADER... [--without HEADER]

The facts come from the named headers and from all that they include in INCLUDE_DIR.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from clang.cindex import Cursor, CursorKind, Diagnostic, Index, TranslationUnit, Type, TypeKind

PROBE = "laneway_probe_"


def parse(include: Path, source: str) -> TranslationUnit:
    return Index.create().parse(
        "probe.c",
        ["-std=gnu11", "-ferror-limit=0", f"-I{include}"],
        [("probe.c", source)],
        TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD,
    )


def errors(unit: TranslationUnit) -> list[Diagnostic]:
    return [found for found in unit.diagnostics if found.severity >= Diagnostic.Error]


def spell(kind: Type) -> str:
    """The type with its typedefs resolved, and without the place of an unnamed one."""
    return re.sub(r"[\w:]*\((unnamed|anonymous)[^)]*\)", "{}", kind.get_canonical().spelling)


def describe_fields(prefix: str, record: Type, base: int) -> Iterator[str]:
    for field in record.get_fields():
        name = f"{prefix}.{field.spelling}"
        offset = base + field.get_field_offsetof() // 8
        yield f"field {name}: offset {offset}, size {field.type.get_size()}, {spell(field.type)}"
        if field.type.get_canonical().kind == TypeKind.RECORD and "{}" in spell(field.type):
            yield from describe_fields(name, field.type.get_canonical(), offset)


def describe_declaration(cursor: Cursor) -> Iterator[str]:
    kind, name = cursor.kind, spell(cursor.type)
    if kind == CursorKind.FUNCTION_DECL:
        linkage = "inline " if cursor.is_definition() else ""
        yield f"function {cursor.spelling}: {linkage}{name}"
    elif kind == CursorKind.VAR_DECL:
        yield f"variable {cursor.spelling}: {name}"
    elif kind == CursorKind.TYPEDEF_DECL:
        yield f"typedef {cursor.spelling}: {name}"
    elif kind == CursorKind.ENUM_DECL:
        if "{}" not in name:
            yield f"type {name}: {spell(cursor.enum_type)}"
        for constant in cursor.get_children():
            if constant.kind == CursorKind.ENUM_CONSTANT_DECL:
                yield f"constant {constant.spelling}: {constant.enum_value}, of {name}"
    elif kind in (CursorKind.STRUCT_DECL, CursorKind.UNION_DECL) and cursor.is_definition():
        yield f"type {name}: size {cursor.type.get_size()}, alignment {cursor.type.get_align()}"
        yield from describe_fields(name, cursor.type, 0)


def count_parameters(macro: Cursor) -> int | None:
    """None for a macro that takes no arguments."""
    tokens = list(macro.get_tokens())
    spellings = [token.spelling for token in tokens]
    if spellings[1:2] != ["("] or tokens[1].extent.start.offset != tokens[0].extent.end.offset:
        return None
    return (spellings.index(")") - 1) // 2


def evaluate(include: Path, source: str, names: list[str]) -> dict[str, str]:
    """The value and size of each macro that is a constant."""
    lines = [
        f"enum : unsigned long long {{ {PROBE}{name} = (unsigned long long)({name}), "
        f"{PROBE}size_{name} = sizeof({name}) }};"
        for name in names
    ]
    unit = parse(include, source + "\n".join(lines))
    failed = {error.location.line - source.count("\n") - 1 for error in errors(unit)}
    found = {
        cursor.spelling.removeprefix(PROBE): cursor.enum_value
        for cursor in unit.cursor.walk_preorder()
        if cursor.kind == CursorKind.ENUM_CONSTANT_DECL and cursor.spelling.startswith(PROBE)
    }
    return {
        name: f"{found[name]}, size {found['size_' + name]}"
        for index, name in enumerate(names)
        if index not in failed
    }


def describe_macros(include: Path, source: str, macros: list[Cursor]) -> Iterator[str]:
    plain = []
    for macro in macros:
        parameters = count_parameters(macro)
        if parameters is not None:
            yield f"macro {macro.spelling}: arity {parameters}"
        elif not re.search("_H_?$", macro.spelling):
            plain.append(macro.spelling)
    values = evaluate(include, source, plain)
    for name in plain:
        yield f"macro {name}: {values.get(name, 'not a constant')}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("include", type=Path)
    parser.add_argument("headers", nargs="+")
    parser.add_argument("--without", action="append", default=[])
    options = parser.parse_args()
    include = options.include.resolve()
    left_out = {include / header for header in options.without}
    source = "".join(f"#include <{header}>\n" for header in options.headers)
    unit = parse(include, source)
    if errors(unit):
        sys.exit("\n".join(map(str, errors(unit))))
    headers = {Path(found.include.name) for found in unit.get_includes()}
    for header in headers:
        if re.search("/include/uc[mpst]/", str(header)) and not header.is_relative_to(include):
            sys.exit(f"{header} stands in for a header that {include} lacks")

    wanted = {str(header) for header in headers - left_out if header.is_relative_to(include)}
    cursors = [c for c in unit.cursor.get_children() if str(c.location.file) in wanted]
    macros = [cursor for cursor in cursors if cursor.kind == CursorKind.MACRO_DEFINITION]
    facts = set(describe_macros(include, source, macros))
    for cursor in cursors:
        if cursor.kind.is_declaration():
            facts.update(describe_declaration(cursor))
    print("\n".join(sorted(facts)))


if __name__ == "__main__":
    main()
