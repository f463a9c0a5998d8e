"""The devices that run fused products. Importing this package registers them."""

from fusepass.runtime import settings
from fusepass.runtime.choosing import store
from fusepass.runtime.target import register
from fusepass.targets import aten, cpu
from fusepass.targets.triton import choice
from fusepass.targets.triton import target as triton
from fusepass.triton_kernels import catalog

register(triton.find, catalog.names)
register(cpu.find, lambda: cpu.KERNELS)
register(aten.find)


def fingerprint() -> str:
    """Changes with all that can change whether fusing pays. Storing what is timed leaves it as it was."""
    times = settings.allows_timing()
    return f"{choice.fingerprint()} {cpu.fingerprint()} {times} {store.edition(times)} {settings.disabled()}"
