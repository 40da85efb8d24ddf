"""The symbols that an object file for Windows or macOS needs from outside itself."""

import struct

COFF_WHOLE_ADDRESS = 1  # IMAGE_REL_AMD64_ADDR64
_COFF_X86_64, _MACH_O_64 = b"\x64\x86", b"\xcf\xfa\xed\xfe"
_COFF_EXTERNAL, _MACH_O_SYMBOL_TABLE, _MACH_O_UNDEFINED_EXTERNAL = 2, 2, 1


def unresolved_in_coff(image):
    """Those that a relocation uses. The marker `_fltused` is listed too, but none refers to it."""
    table, count = struct.unpack_from("<II", image, 8)
    names = set()
    for symbol, _ in coff_relocations(image):
        name, _, home, _, kind = struct.unpack_from("<8sIhHB", image, table + 18 * symbol)
        if home == 0 and kind == _COFF_EXTERNAL:
            is_long, offset = name[:4] == bytes(4), int.from_bytes(name[4:], "little")
            names.add(_text(image, table + 18 * count + offset) if is_long else _text(name, 0))
    return names


def coff_relocations(image):
    """The number of each one's symbol, and its type."""
    assert image.startswith(_COFF_X86_64)
    sections, *_, optional = struct.unpack_from("<HIIIH", image, 2)
    for section in range(sections):
        start, _, count = struct.unpack_from("<IIH", image, 44 + optional + 40 * section)
        yield from struct.iter_unpack("<4xIH", image[start : start + 10 * count])


def unresolved_in_mach_o(image):
    """Without the underscore that this format puts before each name."""
    assert image.startswith(_MACH_O_64)
    position = 32
    while (command := struct.unpack_from("<6I", image, position))[0] != _MACH_O_SYMBOL_TABLE:
        position += command[1]
    _, _, table, count, strings, _ = command
    return {
        _text(image, strings + name).removeprefix("_")
        for name, kind, *_ in struct.iter_unpack("<IBBHQ", image[table : table + 16 * count])
        if kind == _MACH_O_UNDEFINED_EXTERNAL
    }


def _text(data, start):
    return data[start:].partition(b"\0")[0].decode()
