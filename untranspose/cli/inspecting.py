"""The `inspect` command."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from untranspose.cli.flags import Keywords, takes
from untranspose.options import JsonOptions

if TYPE_CHECKING:
    from untranspose.api.inspecting import Inspection, Port


@takes(JsonOptions)
def inspect(
    source: Annotated[str, Argument(metavar="MODEL", help="The ONNX model. It is neither changed nor run.")],
    keywords: Keywords,
    other: Annotated[str | None, Argument(metavar="[OTHER]", help="A second model, to show beside it.")] = None,
) -> None:
    """Show a model's inputs, outputs, operators, parameters and estimated work."""
    from rich.table import Table

    from untranspose.api import inspecting
    from untranspose.ir.protos import printable
    from untranspose.report.terminal import Terminal

    models = inspecting.inspect([source] if other is None else [source, other], **keywords)
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 3))
    for title in ("", *(model.source for model in models)):
        table.add_column(printable(title), overflow="fold")
    for sections in zip(*map(_sections, models), strict=True):
        if title := sections[0][0]:
            table.add_row()
            table.add_row(title, style="bold")
        for name in dict.fromkeys(name for _, rows in sections for name in rows):
            table.add_row(
                printable("  " * bool(title) + name), *(printable(rows.get(name, "-")) for _, rows in sections)
            )
    console = Terminal().console
    if not console.is_terminal:
        console.width = 10_000  # a log keeps each row on one line
    console.print(table)


def _sections(model: "Inspection") -> Iterator[tuple[str, Mapping[str, str]]]:
    from untranspose.report import wording

    def ports(listed: Sequence["Port"]) -> dict[str, str]:
        return {
            port.name: port.type + ("" if port.shape is None else f"[{','.join(map(str, port.shape))}]")
            for port in listed
        }

    def counts(numbers: Mapping[str, int]) -> dict[str, str]:
        return {name: f"{number:,}" for name, number in {"all": sum(numbers.values()), **numbers}.items()}

    yield (
        "",
        {
            "Producer": model.producer or "-",
            "IR version": str(model.ir_version),
            "File size": wording.size(model.file_size),
        },
    )
    yield "Opsets", {domain: str(version) for domain, version in model.opsets.items()}
    yield "Inputs", ports(model.inputs)
    yield "Outputs", ports(model.outputs)
    yield "Operators", counts(model.operators)
    yield "Parameters", counts(model.parameters)
    work = {"multiply-adds": f"{model.multiply_adds:,}", "read and written": wording.size(model.bytes_touched)}
    yield "Estimated work", work | {f"at {name}": str(size) for name, size in model.sizes.items()}
