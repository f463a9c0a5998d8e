"""`fusepass.tune`: measures the kernels for a model's products on this card."""

from typing import Any

from torch.export import ExportedProgram

from fusepass.frontends.api import example_inputs, fuse
from fusepass.targets.triton import tuning


def tune(model: Any, /, *args: Any, backward: bool = False, **kwargs: Any) -> list[dict[str, Any]]:
    """Times every kernel and tile for the products that would fuse, and stores the winners for later runs.

    Takes an ExportedProgram, or a module or function with its arguments; `backward=True` covers training.
    Returns one row for each case and candidate. Models that are compiled afterwards follow the choices.
    """
    # Importing the compiler takes seconds, and most programs never tune.
    from fusepass._compat import _inductor
    from fusepass.frontends.tracing import check_call
    from fusepass.testing import Recorder
    from fusepass.testing.runs import Runner

    with tuning.recording() as calls:
        if isinstance(model, ExportedProgram):
            module = fuse(model).module()
            Runner(module, *((args, kwargs) if args or kwargs else example_inputs(model)), backward).run(
                module
            )
        else:
            check_call(model, args, kwargs)
            with _inductor.compiled_once(model, Recorder()) as compiled:
                Runner(model, args, kwargs, backward).run(compiled)
    if not calls:
        raise tuning.TuningError(
            "no fused product ran on a card: move the model to an NVIDIA GPU; explain shows what fuses"
        )
    return tuning.measure(calls)
