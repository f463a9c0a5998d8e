"""The devices that run fused products. Importing this package registers them."""

from fusepass.runtime import settings
from fusepass.runtime.target import register
from fusepass.runtime.verdicts import store
from fusepass.targets import aten, cpu
from fusepass.targets.triton import choice
from fusepass.targets.triton import target as triton
from fusepass.triton_kernels import catalog

register(triton.find, catalog.names)
register(cpu.find, lambda: (*cpu.choice.KERNELS, *cpu.choice.COMPOSITES))
register(aten.find)


def fingerprint() -> str:
    """Changes with all that can change whether fusing pays. Storing what is timed leaves it as it was."""
    times, checks = settings.allows_timing(), settings.checks_kernels()
    # Cached code calls its kernels directly, so it must not outlive the verdicts on them.
    edition = store.edition(times or checks)
    return f"{choice.fingerprint()} {cpu.fingerprint()} {times} {checks} {edition} {settings.disabled()}"
