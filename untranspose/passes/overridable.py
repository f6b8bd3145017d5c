"""Weights that a model also lists as inputs. From IR version 4 a caller may feed them, so they are no constants."""

from __future__ import annotations

from untranspose.ir import Model, Value


def overridable_weights(model: Model) -> list[Value]:
    graph = model.graph
    trained = set(graph.sink.inputs[len(graph.outputs) :])  # variables whether or not they are inputs
    return [
        value for value in graph.inputs if value in graph.initializers and not value.tensor and value not in trained
    ]


def overridable_note(model: Model) -> str | None:
    """What the summary says about them, if there are any."""
    count = len(overridable_weights(model))
    subject = "1 weight is also an input and stays" if count == 1 else f"{count} weights are also inputs and stay"
    return f"{subject} overridable; --freeze-initializers makes constants of such weights." if count else None
