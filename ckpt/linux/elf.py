"""The little of ELF that is needed to find the functions of a vDSO."""

import struct

MAGIC = b"\x7fELF"
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
_SHT_DYNSYM, _STT_FUNC = 11, 2


def functions(image: bytes) -> dict[str, int]:
    """The offset of each exported function in an object that is linked at address 0."""
    header = HEADER.unpack_from(image)
    table, count = header[6], header[12]
    sections = [SECTION.unpack_from(image, table + index * SECTION.size) for index in range(count)]
    found = {}
    for _, kind, _, _, offset, size, link, *_ in sections:
        if kind == _SHT_DYNSYM:
            names = image[sections[link][4] :]
            for name, info, _, section, value, _ in SYMBOL.iter_unpack(image[offset : offset + size]):
                if info & 0xF == _STT_FUNC and section:
                    found[names[name : names.index(b"\0", name)].decode()] = value
    return found
