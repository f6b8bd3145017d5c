"""The graph around one node, as boxes and wires with coordinates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from untranspose.ir import Node, Value
from untranspose.ir.graph import OUTPUTS
from untranspose.ops.traits import MEASURES, RESHAPES
from untranspose.ops.types import INDEX_TYPES
from untranspose.report import orders, wording
from untranspose.report.layering import Place, lay_out

_REACH = 2  # operators above and below the node, not counting Reshapes
_MAX_BOXES = 9
_MAX_FAN = 3
_WIDTH, _HEIGHT, _GAP, _MARGIN = 252, 60, 22, 6
_LETTERS = 32  # that fit on one line of a box


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    value: Value
    side: str


Part = Node | Port


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    title: str
    name: str
    shape: str
    order: str
    colour: str
    kind: str  # "focus", "transpose", "port" or "operator"
    hint: str
    has_more_above: bool
    has_more_below: bool


@dataclass(frozen=True)
class Wire:
    path: str
    colour: str


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: list[Box]
    wires: list[Wire]
    box_width: int = _WIDTH
    box_height: int = _HEIGHT


def draw(focus: Node, image_orders: Mapping[Value, str], shows: Callable[[Node], bool] = lambda node: True) -> Drawing:
    parts = neighbourhood(focus, shows)
    is_unnamed = focus.op == "Transpose" and focus.output not in image_orders
    named = orders.relative_orders(focus, parts) if is_unnamed else {}
    named |= {value: image_orders[value] for value in map(_data, parts) if value in image_orders}
    links = list(dict.fromkeys((above, part) for part in parts for above in _above(part, True) if above in parts))
    places, routes = lay_out(list(parts), links, _WIDTH, _GAP)
    wires = [
        Wire(_path(list(map(_centre, route))), _colour(named.get(_data(above), "")))
        for (above, _), route in zip(links, routes, strict=True)
    ]
    boxes = [
        _box(part, _centre(place), named.get(_data(part), ""), part is focus, parts)
        for part, place in zip(parts, places, strict=True)
    ]
    right = max([box.x + _WIDTH for box in boxes] + [_centre(place)[0] for route in routes for place in route])
    return Drawing(right + _MARGIN, max(box.y for box in boxes) + _HEIGHT + 2 * _MARGIN, boxes, wires)


def neighbourhood(focus: Node, shows: Callable[[Node], bool] = lambda node: True) -> dict[Part, None]:
    """The parts that feed `focus` and that it feeds, nearest first."""
    parts: dict[Part, None] = {focus: None}
    pending: list[tuple[Node, Callable[[Part], Iterator[Part]], int]] = [
        (focus, _above, _REACH),
        (focus, _below, _REACH),
    ]
    for node, step, reach in pending:
        for part in itertools.islice(step(node), _MAX_FAN):
            if part not in parts and len(parts) < _MAX_BOXES and (isinstance(part, Port) or shows(part)):
                parts[part] = None
                if isinstance(part, Node) and (left := reach - (part.op not in RESHAPES)):
                    pending.append((part, step, left))
    return parts


def _above(part: Part, with_details: bool = False) -> Iterator[Part]:
    if isinstance(part, Port):
        values = [part.value] if part.side == "output" else []
    else:
        values = [value for value in part.inputs if value is not None and (with_details or not _is_detail(value))]
    return (value.producer or Port(value, "input") for value in values)


def _below(part: Part) -> Iterator[Part]:
    for value in part.outputs if isinstance(part, Node) else [part.value] * (part.side == "input"):
        for reader, _ in value.uses:
            if reader.op not in MEASURES:
                yield Port(value, "output") if reader.op == OUTPUTS else reader


def _is_detail(value: Value) -> bool:
    """Weights and shape arithmetic would crowd out the data."""
    is_size = value.dtype in INDEX_TYPES and len(value.shape or ()) < 2
    return value.tensor is not None or is_size


def _data(part: Part) -> Value:
    return part.value if isinstance(part, Port) else part.output


Point = tuple[int, int]


def _centre(place: Place) -> Point:
    return round(place.x) + _MARGIN, place.layer * (_HEIGHT + _GAP) + _HEIGHT // 2 + 2 * _MARGIN


def _path(points: list[Point]) -> str:
    """Straight down through each layer, and in a curve from one layer to the next."""
    half = _HEIGHT // 2
    path = f"M{points[0][0]} {points[0][1]}"
    for (x, y), (next_x, next_y) in itertools.pairwise(points):
        middle = (y + next_y) // 2
        path += f"V{y + half}C{x} {middle + 6} {next_x} {middle - 6} {next_x} {next_y - half}"
    return path


def _box(part: Part, centre: Point, order: str, is_focus: bool, parts: Mapping[Part, None]) -> Box:
    value = _data(part)
    shape = "" if value.shape is None else wording.bracketed(value.shape)
    if isinstance(part, Port):
        title, name, kind = part.side if value.graph.owner is None else f"subgraph {part.side}", value.name, "port"
    elif part.op == "Transpose":
        perm = part.attributes.get("perm")
        title = "Transpose" + (f" {wording.bracketed(perm)}" if perm else "")
        name, kind = part.label, "focus" if is_focus else "transpose"
    else:
        title, name, kind = part.op, part.label, "operator"
    return Box(
        x=centre[0] - _WIDTH // 2,
        y=centre[1] - _HEIGHT // 2,
        title=_shortened(title, _LETTERS - 6 - len(order)),
        name=_shortened(name[::-1], _LETTERS)[::-1],  # exporters' names differ at their ends
        shape=_shortened(shape, _LETTERS),
        order=order,
        colour=_colour(order),
        kind=kind,
        hint=f"{title} {name} {shape}",
        has_more_above=any(other not in parts for other in _above(part)),
        has_more_below=any(other not in parts for other in _below(part)),
    )


def _shortened(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: max(letters - 1, 0)] + "…"


def _colour(order: str) -> str:
    """A class of the style sheet."""
    if not order:
        return "unknown"
    if order in orders.CHANNELS_FIRST.values():
        return "first"
    if order in orders.CHANNELS_LAST.values():
        return "last"
    return "source" if order.islower() and list(order) == sorted(order) else "other"
