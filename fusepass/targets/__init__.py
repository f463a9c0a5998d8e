"""The devices that run fused products. Importing this package registers them."""

from fusepass.runtime.target import register
from fusepass.targets import aten, triton

register(triton.find, aten.find)


def fingerprint() -> str:
    """Changes with all that can change a target's answer to whether fusing pays."""
    return triton.fingerprint()
