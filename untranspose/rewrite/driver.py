"""The worklist that applies rules. It visits each node once, and again only where an edit touched it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from untranspose.analysis import Rounding
from untranspose.errors import UntransposeError
from untranspose.ir import Model, Node, Value, clone, substitute
from untranspose.ir.elements import UnknownTypeError
from untranspose.rewrite.builder import Builder
from untranspose.rewrite.guards import check_changes, check_match
from untranspose.rewrite.match import DeclinedError, Match
from untranspose.rewrite.outline import Outline, outline_of
from untranspose.rewrite.patterns import Trace, find
from untranspose.rewrite.rule import Replacement, Rule
from untranspose.targets import PORTABLE, Target

_EDITS_PER_NODE = 32  # beyond this, rules must be undoing one another
_WIDE = 16  # a node with more inputs and outputs is slow to visit
_FEW_READERS = 8  # waking every reader of a much-read value at each edit would take quadratic time

# Called after each edit with the rule's name, the nodes that went and those that came.
Listener = Callable[[str, Sequence[Node], Sequence[Node]], None]


class RuleError(Exception):
    """A rule raised, or never ran out of work."""

    def __init__(self, rule: str, cause: str) -> None:
        super().__init__(rule, cause)
        self.rule, self.cause = rule, cause


def apply_rules(
    model: Model,
    rules: Sequence[Rule],
    target: Target = PORTABLE,
    sizes: Mapping[str, int] | None = None,
    size_limit: int | None = None,
    listener: Listener | None = None,
) -> Counter[str]:
    """Rewrite an inferred model in place, and count how often each rule fired. At a node, earlier rules go first."""
    rules = tuple(rules)
    roots = _roots_of(rules)
    nodes = list(model.graph.walk())
    queue = deque(node for node in nodes if node.op in roots)
    waiting, fired, build = set(queue), Counter[str](), Builder(model, target, sizes or {}, size_limit)
    while queue:
        waiting.remove(node := queue.popleft())
        for each in _worth_trying(rules, outline_of(node)) if node in node.graph else ():
            if (touched := _attempt(each, node, build, listener=listener)) is not None:
                fired[each.name] += 1
                if fired[each.name] > _EDITS_PER_NODE * len(nodes):
                    raise RuleError(each.name, "an endless loop: it fires again and again")
                woken = [other for other in dict.fromkeys(touched) if other.op in roots and other not in waiting]
                waiting.update(woken)
                queue.extendleft(other for other in reversed(woken) if not _is_wide(other))
                queue.extend(filter(_is_wide, woken))  # last, so that one visit covers many edits
                break
    return fired


@lru_cache(maxsize=256)
def _roots_of(rules: tuple[Rule, ...]) -> Mapping[str, Sequence[Rule]]:
    by_root: dict[str, list[Rule]] = {}
    for each in rules:
        for root in each.pattern.roots:
            by_root.setdefault(root, []).append(each)
    return by_root


@lru_cache(maxsize=1 << 14)
def _worth_trying(rules: tuple[Rule, ...], outline: Outline) -> Sequence[Rule]:
    return [each for each in _roots_of(rules)[outline.op] if each.pattern.may_match(outline)]


def why_not(model: Model, rule: Rule, target: Target, sizes: Mapping[str, int]) -> Iterator[tuple[Node, str]]:
    """For each node that could be the rule's root, the reason why it does not fire there, the nearest miss first."""
    model, misses = clone(model), []
    build = Builder(model, target, sizes)
    for node in model.graph.walk():
        if node.op in rule.pattern.roots and _attempt(rule, node, build, trace := Trace()) is None:
            misses.append((trace.depth, node, trace.reason or "it has other operands"))
    return ((node, reason) for _, node, reason in sorted(misses, key=lambda miss: -miss[0]))


def _attempt(
    rule: Rule, node: Node, build: Builder, trace: Trace | None = None, listener: Listener | None = None
) -> list[Node] | None:
    """Apply `rule` at `node` if it matches and does not decline. Returns the nodes that are worth another visit."""
    if not node.outputs or not any(value.uses for value in node.outputs):
        return None
    for match in find(rule.pattern, node, trace):
        build.start(match)
        try:
            check_match(rule, match, build)
            changes = _changes(match, rule.function(match, build))
            check_changes(rule, match, changes, build)
        except (DeclinedError, UnknownTypeError) as reason:
            build.finish(is_taken=False)
            if trace:
                trace.fail(match.binding("", None), str(reason))
            continue
        except UntransposeError:
            raise
        except Exception as error:
            raise RuleError(rule.name, f"{type(error).__name__}: {error}") from error
        narrow = [each for each in match.nodes if each is node or not _is_wide(each)]
        operands = [value for each in narrow for value in each.inputs if value and value.tensor is None]
        made, gone = set(build.made), []
        for old, new in changes.items():
            gone += substitute(old, new, is_new=new in made)
            made.discard(new)
        build.once(Rounding).follow(changes)
        built = build.finish(is_taken=True)
        if listener:
            listener(rule.name, gone + build.dropped, built)
        return [*built, *_readers([*changes.values(), *operands])]
    return None


def _changes(match: Match, replacement: Replacement) -> Mapping[Value, Value]:
    if replacement is None:
        raise DeclinedError("its function returned None")
    if isinstance(replacement, Mapping):
        changes = dict(replacement)
    else:
        changes = dict(
            zip(match.root.outputs, [replacement] if isinstance(replacement, Value) else replacement, strict=False)
        )
        if any(value.uses for value in match.root.outputs if value not in changes):
            raise DeclinedError("a further output of its root is read")
    changes = {old: new for old, new in changes.items() if old.uses and new is not old}
    if not changes:
        raise DeclinedError("it would change nothing")
    return changes


def _is_wide(node: Node) -> bool:
    return len(node.inputs) + len(node.outputs) > _WIDE


def _readers(values: Iterable[Value]) -> Iterator[Node]:
    return (node for value in values if len(value.uses) <= _FEW_READERS for node, _ in value.uses)
