"""Outlines a nest's loops as a function, which every nest of the same form shares, in this program or any other.

The function takes its parameters, and the numbers of its arrays, from a section of the kernel's parameter block.
"""

from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.nests import Nest
from fusedflow._ir.debug import check_statements
from fusedflow._ir.listing import Listing, list_statements
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.statements import Block, CallOutlined


class Outlined(NamedTuple):
    statements: Block
    listing: Listing
    #: The parameter that must be set to its address. Its section starts there.
    address: Expr


class Outliner:
    def __init__(self, args: KernelArgs, is_on: bool) -> None:
        self._args, self.is_on, self.functions = args, is_on, list[Outlined]()

    def takes(self, nest: Nest) -> bool:
        """A function has no way to report a failed check."""
        return self.is_on and all(expr.op != "require" for expr in nest.exprs)

    def __call__(self, block: Block, is_outlined: bool, tile: Expr = ZERO) -> Block:
        """Returns statements that run the block. If it is outlined, its argument "tile" stands for `tile`."""
        return [self._call(block, tile)] if block and is_outlined else block

    def _call(self, statements: Block, tile: Expr) -> CallOutlined:
        check_statements("outlining", statements)
        listing = list_statements(statements, is_outlined=True)
        self.functions.append(Outlined(statements, listing, address := self._args.int_param(0)))
        for kind, number in listing.slots:
            if kind == "array":
                self._args.int_param(number)
            else:
                self._args.repeat_param(number)
        return CallOutlined(address, tile)
