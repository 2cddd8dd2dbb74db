"""Outlines a nest's loops as a function, which every nest of the same form shares, in this program or any other.

The function takes its parameters, and the numbers of its arrays, from a section of the kernel's parameter block.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._ir.debug import check_statements
from fusedflow._ir.listing import Listing, list_statements
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.statements import Block, CallOutlined, Statement


class Outlined(NamedTuple):
    statements: Block
    listing: Listing
    #: The parameter that must be set to its address. Its section starts there.
    address: Expr


class Outliner:
    def __init__(self, args: KernelArgs, is_on: bool) -> None:
        self._args, self.is_on, self.functions = args, is_on, list[Outlined]()

    def __call__(self, blocks: Sequence[Block], setup: Sequence[Statement] = (), tile: Expr = ZERO) -> Block:
        """Returns statements that run the blocks, which each need `setup`. Their argument "tile" stands for `tile`."""
        if not self.is_on:
            return [*setup, *itertools.chain(*blocks)]
        return [self._call([*setup, *block], tile) for block in blocks if block]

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
