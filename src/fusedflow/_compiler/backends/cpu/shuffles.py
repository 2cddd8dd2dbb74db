"""Transposes a block in registers."""

from collections.abc import Sequence

from llvmlite import ir

from fusedflow._compiler.backends.cpu.primitives import call, joined, shuffle, suffix


def transpose_block(
    builder: ir.IRBuilder, rows: Sequence[ir.Value], columns: Sequence[ir.Value], is_inward: bool
) -> None:
    """Copies between rows of 16 bytes and columns of one register. Loads and stores move the parts of a register."""
    width, element = len(columns), ir.FloatType() if len(columns) == 4 else ir.DoubleType()
    row_type, column_type = ir.VectorType(element, width), ir.VectorType(element, len(rows))
    if is_inward:
        loaded = [builder.load(row, typ=row_type, align=1) for row in rows]
        squares = _transposed_squares(builder, [joined(builder, loaded[first::width]) for first in range(width)])
        for vector, column in zip(squares, columns, strict=True):
            builder.store(vector, column, align=1)
        return
    squares = _transposed_squares(builder, [builder.load(column, typ=column_type, align=1) for column in columns])
    for at, row in enumerate(rows):
        vector, first = squares[at % width], at - at % width
        builder.store(shuffle(builder, vector, vector, range(first, first + width)), row, align=1)


def _transposed_squares(builder: ir.IRBuilder, vectors: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Transposes each square of lanes that the vectors form side by side, by rounds of perfect shuffles."""
    width, lanes = len(vectors), vectors[0].type.count
    half = width // 2

    def fenced(vector: ir.Value) -> ir.Value:
        """LLVM would merge quick shuffles into slow ones."""
        return call(builder, f"llvm.arithmetic.fence.{suffix(vector.type)}", vector.type, [vector])

    def zipped(a: ir.Value, b: ir.Value, start: int) -> ir.Value:
        order = [at - at % width + start + at % width // 2 + at % 2 * lanes for at in range(lanes)]
        return fenced(shuffle(builder, a, b, order))

    vectors = list(map(fenced, vectors))
    for _ in range(width.bit_length() - 1):
        vectors = [zipped(vectors[at], vectors[at + half], start) for at in range(half) for start in (0, half)]
    return vectors
