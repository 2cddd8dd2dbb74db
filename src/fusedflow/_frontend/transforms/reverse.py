"""The backward pass that `grad`, tapes and `gradients` share. Like any Tensor code, it runs eagerly or traced."""

from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Sequence
from typing import Any

from fusedflow._base.contexts import setting
from fusedflow._base.devices import on_device
from fusedflow._base.locations import located
from fusedflow._base.walks import postorder
from fusedflow._frontend.numpy.common import broadcasted, converted, reshaped
from fusedflow._frontend.ops.reductions import SUM
from fusedflow._frontend.ops.rules import Cotangent, filled
from fusedflow._frontend.tracing.branching import moved, under
from fusedflow._frontend.tracing.cells import Contents, Contiguity
from fusedflow._frontend.tracing.predicates import MOVE, Predicate, lineage
from fusedflow._frontend.tracing.recording import DEFAULT_GRAPH
from fusedflow._frontend.tracing.tape import TapeEntry, check_same_loop, is_inexact, key_of
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, exact_snapshot, wrap
from fusedflow._frontend.tracing.trace import attributed_to, current_predicate, current_trace
from fusedflow._frontend.transforms.accumulation import Accumulator
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Elementwise
from fusedflow._ir.spec import Shape
from fusedflow.errors import InvalidArgumentError, NoGradientError, ShapeError


def tensor_of(contents: Contents) -> Tensor:
    return wrap(contents, current_trace() if isinstance(contents, Value) else None, Contiguity.UNKNOWN)


def zeros_like(x: Tensor) -> Tensor:
    return filled(x.shape, 0, x.dtype)


def instantiate_zeros(cotangent: Cotangent | None, x: Tensor) -> Any:
    """Returns the cotangent of `x` as a plain tensor, with its symbolic zeros filled in."""
    return cotangent.materialized() if cotangent else zeros_like(x)


def one_or_tuple(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def upstream_entries(values: Iterable[Contents]) -> list[TapeEntry]:
    """Tape entries for all the traced ops that `values` depend on, in topological order."""
    roots = [value.node for value in values if isinstance(value, Value)]
    check_same_loop(None)
    predicates: dict[Node, Predicate] = {}
    trace = current_trace()
    while trace:
        predicates, trace = predicates | trace.predicates, trace.parent
    nodes = postorder(roots, lambda node: [value.node for value in node.inputs])
    return [TapeEntry.of(node)._replace(predicate=predicates.get(node)) for node in nodes]


def on_path(
    steps: Iterable[TapeEntry], sources: Iterable[Any], targets: Iterable[Any], stops: Container[Hashable] = ()
) -> list[TapeEntry]:
    """Keeps the entries on a path from a source to a target. Only operands that depend on a source stay active."""
    reached, onward = set(map(key_of, sources)), []
    for step in steps:
        narrowed = step.within(reached)
        if any(narrowed.active):
            onward.append(narrowed)
            reached.update(key for key in map(key_of, filter(is_inexact, step.results)) if key not in stops)
    needed, path = set(map(key_of, targets)), []
    for step in reversed(onward):
        if any(key in needed and key in reached and key not in stops for key in map(key_of, step.results)):
            path.append(step)
            needed.update(key_of(item) for item, active in zip(step.operands, step.active, strict=True) if active)
    return path[::-1]


def check_has_rule(step: TapeEntry) -> None:
    if step.op.gradient is None and step.op.pullback is None:
        advice = "Wrap its result in ff.stop_gradient, or give it one with gradient= or ff.custom_gradient"
        raise NoGradientError(located(f"{step.op.name} has no gradient. {advice}", step.location))


class _Shares:
    """The cotangents of one value, by the device and the predicate that they were made under.

    So each device transfers only one array.
    """

    def __init__(self, contents: Contents) -> None:
        self._spec = tensor_of(contents)._spec
        self.shares: dict[tuple[str, Predicate | None], Accumulator] = defaultdict(lambda: Accumulator(self._spec))

    def sum(self) -> Cotangent | None:
        total, holding = Accumulator(self._spec), (None, *lineage(current_predicate()))
        for (device, predicate), share in self.shares.items():
            with on_device(device), under(predicate):
                part = share.sum()
                part = part if not part or predicate in holding else _zero_elsewhere(part)
            if part:
                total.add(part)
        return total.sum()


def _zero_elsewhere(part: Cotangent) -> Cotangent:
    """Extends a cotangent to where the current predicate does not hold."""
    shape = part.values.shape
    with under(None):
        zeros, nowhere = zeros_like(part.values), filled(shape, False, bool)
    return Cotangent(
        moved(part.values, zeros), moved(filled(shape, True, bool) if part.mask is None else part.mask, nowhere)
    )


def _of_move(shares: _Shares) -> list[tuple[Cotangent | None, Predicate | None]]:
    """The cotangents of a move's two operands, each with the predicate that it is under."""
    is_kept: Any = moved(as_tensor(False), as_tensor(True))
    with under(None):
        g = shares.sum()
        old = g and Cotangent(g.values, broadcasted(is_kept, g.values.shape) if g.mask is None else is_kept & g.mask)
    return [(g, current_predicate()), (old, None)]


def backward_pass(
    steps: Sequence[TapeEntry],
    seeds: Collection[tuple[Contents, Cotangent]],
    sources: Sequence[Contents],
    stops: Container[Hashable] = (),
) -> list[Cotangent | None]:
    """Returns the cotangent of each source, given those of the targets in `seeds`, or None if it is unconnected.

    No cotangent flows through a value whose key is in `stops`.
    """
    totals: dict[Hashable, _Shares] = {}
    kept = set(map(key_of, sources))

    def total(contents: Contents) -> _Shares:
        return totals.setdefault(key_of(contents), _Shares(contents))

    def pulled_back(step: TapeEntry) -> Iterable[tuple[Contents, Cotangent | None, Predicate | None]]:
        first, here = total(step.results[0]), (step.device, step.predicate)
        if step.op is MOVE:
            return [(x, *found) for x, found in zip(step.operands, _of_move(first), strict=True)]
        if [*first.shares] == [here]:
            parts = first.shares[here].through(step.op, list(map(tensor_of, step.operands)), step.attrs)
            if parts is not None:
                return [(step.operands[0], part, step.predicate) for part in parts]
        incoming = [None if key_of(y) in stops else total(y).sum() for y in step.results]
        found = apply_vjp_rule(step, incoming) if any(incoming) else []
        return [(x, g, step.predicate) for x, g in zip(step.operands, found, strict=False)]

    with setting(DEFAULT_GRAPH, None):
        for target, seed in seeds:
            total(target).shares["", current_predicate()].add(seed)
        for step in reversed(on_path(steps, sources, [target for target, _ in seeds], stops)):
            with attributed_to(step.location, step.device), under(step.predicate):
                for operand, cotangent, predicate in pulled_back(step):
                    if cotangent:
                        with under(predicate):
                            total(operand).shares[step.device, predicate].add(cotangent)
            for key in set(map(key_of, step.results)) - kept:
                totals.pop(key, None)
        return [total(source).sum() for source in sources]


def apply_vjp_rule(step: TapeEntry, incoming: Sequence[Cotangent | None]) -> list[Cotangent | None]:
    """Applies the op's gradient rule to `incoming`, and returns the cotangents of the entry's active operands."""
    check_has_rule(step)
    op, operands, results = step.op, list(map(tensor_of, step.operands)), list(map(tensor_of, step.results))

    def active_part(given: Any, is_mask: bool = False) -> list[Cotangent | None]:
        parts = conform_cotangents(op.name, given, operands, is_mask)
        return [part if active else None for part, active in zip(parts, step.active, strict=True)]

    def run_rule(*given: Tensor, is_mask: bool = False) -> list[Cotangent | None]:
        # Pass copies, since a cotangent may be shared and a rule may write to its arguments.
        arguments = [one_or_tuple(list(map(exact_snapshot, given))), one_or_tuple(results), *operands]
        rules: Any = op.gradient
        if callable(rules):
            return active_part(rules(*arguments, **step.attrs), is_mask)
        chosen = zip(rules, step.active, strict=True)
        return active_part([rule(*arguments, **step.attrs) if rule and on else None for rule, on in chosen], is_mask)

    if op.pullback:
        return active_part(op.pullback(incoming, results, operands, step.active, **step.attrs))
    first = incoming[0]
    if first and first.mask is not None and isinstance(op.kind, Elementwise):
        # The mask passes through, so anything that the rule computes for masked-out elements, even NaN, is discarded.
        parts = run_rule(first.values)
        return [p and p._replace(mask=first.mask if p.mask is None else p.mask & first.mask) for p in parts]
    parts = run_rule(*(instantiate_zeros(g, y) for g, y in zip(incoming, results, strict=True)))
    if first and first.mask is not None and op.linear:
        masks = run_rule(first.mask, is_mask=True)
        return [part and mask and part._replace(mask=mask.values) for part, mask in zip(parts, masks, strict=True)]
    return parts


def conform_cotangents(
    name: str, given: Any, operands: Sequence[Tensor], is_mask: bool = False
) -> list[Cotangent | None]:
    """Normalizes a rule's result to one cotangent, or None, for each operand, with that operand's shape and dtype."""
    parts = given if type(given) in (tuple, list) else [given]
    if len(parts) != len(operands):
        message = f"the gradient of {name} must give one result for each of its {len(operands)} inputs"
        raise InvalidArgumentError(located(f"{message}, but gave {len(parts)}"))

    def fitted(part: Any, operand: Tensor) -> Cotangent:
        cotangent = part if isinstance(part, Cotangent) else Cotangent(as_tensor(part))
        if cotangent.place or cotangent.hole:
            return cotangent
        values = _unbroadcast(cotangent.values, operand.shape, name)
        return Cotangent(values if is_mask else converted(values, operand.dtype), cotangent.mask)

    return [None if part is None else fitted(part, operand) for part, operand in zip(parts, operands, strict=True)]


def _unbroadcast(x: Tensor, shape: Shape, name: str) -> Tensor:
    """Undoes broadcasting, by summing `x` down to `shape`. A scalar is broadcast up to it instead."""
    if x.shape == shape:
        return x
    if not x.ndim:
        return broadcasted(x, shape)
    padded = (1,) * (x.ndim - len(shape)) + shape
    if len(padded) != x.ndim or any(want not in (1, have) for want, have in zip(padded, x.shape, strict=True)):
        raise ShapeError(located(f"the gradient of {name} gave shape {x.shape} for an input of shape {shape}"))
    return reshaped(apply(SUM, x, axes=tuple(a for a, size in enumerate(padded) if size != x.shape[a])), shape)
