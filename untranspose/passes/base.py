"""What a pass is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from untranspose.ir import Model
from untranspose.targets import PORTABLE, Target


@dataclass
class Context:
    """What all passes of one run share."""

    target: Target = PORTABLE
    sizes: Mapping[str, int] = field(default_factory=dict)  # nominal size of each input symbol, for costs alone
    notes: list[str] = field(default_factory=list)
    size_limit: int | None = None  # what `growth.stored_bytes` may reach; the manager sets it when a run starts

    def note(self, text: str) -> None:
        """Tell the user something in the summary, once."""
        if text not in self.notes:
            self.notes.append(text)


class Pass(ABC):
    """A rewrite of the whole model. Write it as a dataclass: its fields are its options, its docstring its help.

    Shapes are up to date when `run` starts. The manager sees by itself whether anything changed.
    """

    name: ClassVar[str]
    costly: ClassVar[bool] = False  # waits until the other passes have nothing left to do

    @property
    def after_loop(self) -> bool:
        """Whether it runs once, after the loop, because another pass might take out the nodes that it adds."""
        return False

    @abstractmethod
    def run(self, model: Model, context: Context) -> None: ...
