"""Markdown tables that also line up in a terminal."""


def print_line(*cells: str) -> None:
    print(f"| {cells[0]:26} | " + " | ".join(f"{cell:>20}" for cell in cells[1:]) + " |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_line("", *columns)
    print_line("-" * 26, *["-" * 19 + ":"] * len(columns))
