"""The devices that run fused products. Importing this package registers them."""

from fusepass.runtime.target import register
from fusepass.targets import aten, cpu
from fusepass.targets.triton import target as triton

register(triton.find, cpu.find, aten.find)


def fingerprint() -> str:
    """Changes with all that can change a target's answer to whether fusing pays."""
    return f"{triton.fingerprint()} {cpu.fingerprint()}"
