"""Names as users type them."""

import difflib
import re
from collections.abc import Collection

from untranspose.errors import BadInputError


def canonical(name: str) -> str:
    """What is left of a name without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name).lower()


def choose(typed: str, names: Collection[str], kind: str) -> str:
    """The one of `names` that `typed` stands for."""
    known = {canonical(name): name for name in names}
    wanted = canonical(typed)
    if wanted in known:
        return known[wanted]
    close = [name for name in known if wanted and wanted in name] + difflib.get_close_matches(wanted, known)
    advice = f"choose from {', '.join(names)}"
    if close:  # a short name is close to others that mean something else, as gpu is to npu
        is_doubtful = len(wanted) < 4 and len(names) > 1
        advice = f"did you mean {known[close[0]]}?" + (f" Or {advice}" if is_doubtful else "")
    raise BadInputError(f"there is no {kind} named {typed.strip()!r}; {advice}")
