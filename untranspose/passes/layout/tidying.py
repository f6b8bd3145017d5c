"""What the passes that tidy chains of views have in common."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.passes.base import Pass


@dataclass
class TidyingPass(Pass):
    """With `always`, it lowers ranks even where that adds nodes. The loop would undo that, so it runs afterwards."""

    phase = "layout"
    always: bool = False

    @property
    def after_loop(self) -> bool:
        return self.always
