"""The command line: `fusepass` and `python -m fusepass`. docs/command-line.md is its contract."""

import json
import traceback
from collections.abc import Sequence

from fusepass.cli.console import Problem, complain, show
from fusepass.cli.parser import build_parser

__all__ = ["main"]

OK, CHECK_FAILED, UNUSABLE, CRASHED, INTERRUPTED = 0, 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = build_parser().parse_args(argv)
        result = options.run(options)
    except Problem as problem:
        complain(problem)
        return UNUSABLE
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        # Python's own exit code would be 1, which tells CI that a check failed.
        traceback.print_exc()
        return CRASHED
    if isinstance(result, int):  # the demo prints as it goes
        return result
    show(_as_json({"ok": not result.failure} | result.data) if options.json else result.text)
    if result.failure:
        complain(result.failure)
    return CHECK_FAILED if result.failure else OK


def _as_json(data: object) -> str:
    # JSON has no NaN or infinity; they become null.
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)
