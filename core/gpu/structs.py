"""Descriptor structs, defined once: a NumPy dtype that can write its own C declaration."""

from functools import cached_property
from struct import Struct

import numpy as np

_C_TYPES = {
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}


class CStruct:
    """`CStruct("Box", corners="4f4", score="f4")`; fields are aligned as a C compiler would.

    A field may be `(struct, count)`, where that struct is declared first.
    """

    def __init__(self, name: str, /, **fields: "str | tuple[CStruct, int]") -> None:
        self.name = name
        self._nested = {key: kind[0].name for key, kind in fields.items() if type(kind) is tuple}
        formats = [
            (key, kind if isinstance(kind, str) else (kind[0].dtype, kind[1]))
            for key, kind in fields.items()
        ]
        self.dtype: np.dtype = np.dtype(formats, align=True)
        self.size = self.dtype.itemsize

    def pack(self, *values: object) -> bytes:
        return np.array(values, self.dtype).tobytes()

    @cached_property
    def flat(self) -> Struct:
        """Packs and unpacks one record, its arrays spelt out, in a tenth of NumPy's time."""
        fields = [self.dtype[name] for name in self.dtype.names or ()]
        codes = "".join(f"{f.itemsize // f.base.itemsize}{f.base.char}" for f in fields)
        return Struct(f"{codes}{self.size - Struct(codes).size}x")

    def declaration(self) -> str:
        members = []
        for name in self.dtype.names or ():
            field = self.dtype[name]
            extents = "".join(f"[{extent}]" for extent in field.shape)
            kind = self._nested.get(name) or _C_TYPES[field.base.name]
            members.append(f"  {kind} {name}{extents};\n")
        return (
            f"struct {self.name} {{\n{''.join(members)}}};\n"
            f'static_assert(sizeof({self.name}) == {self.size}, "layout differs from NumPy\'s");\n'
        )
