"""Tools for tests: count what fused, and check that it still agrees with eager."""

from fusepass.testing.counts import assert_node_counts, count_nodes
from fusepass.testing.recorder import Recorder
from fusepass.testing.verification import verify

__all__ = ["Recorder", "assert_node_counts", "count_nodes", "verify"]
