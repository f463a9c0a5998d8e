"""`fusepass.package`: AOTInductor, with the backend's pass."""

import io
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from fusepass._compat import _inductor, _package_inputs
from fusepass.frontends.compile.backend import pop_fusion
from fusepass.frontends.compile.pipeline import with_fusion
from fusepass.frontends.export.files import write_whole


def write_package(program: ExportedProgram, path: Path, options: dict[str, Any], **keywords: Any) -> None:
    fusion = pop_fusion(options, program.graph_module.code)
    patches = _package_inputs.checking_inputs(program, with_fusion(options, fusion, is_inference=True))

    def write(buffer: io.BytesIO) -> None:
        _inductor.aoti_compile_and_package(program, package_path=buffer, inductor_configs=patches, **keywords)

    write_whole(path, write)
