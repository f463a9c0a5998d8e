import pytest

from tests.helpers import python

USES_IT = """
import torch
from fusepass.testing import assert_node_counts

def layer(x, w):
    return (x @ w).relu() @ w

def run(recorder, rows):
    torch.compile(layer, backend=recorder)(torch.ones(rows, 8), torch.ones(8, 8))

def test_first(fusepass_recorder):
    run(fusepass_recorder, 4)
    assert_node_counts(fusepass_recorder, {"matmul+relu": 1})

def test_second(fusepass_recorder):
    run(fusepass_recorder, 5)
    # Had Dynamo remembered the first test, the rows would be dynamic.
    assert [row["shapes"][0] for row in fusepass_recorder.report] == [[5, 8], [5, 8]]

def test_wrong_count(fusepass_recorder):
    run(fusepass_recorder, 4)
    assert_node_counts(fusepass_recorder, {"fusepass.gemm_epilogue": 2})
"""

DOES_NOT = """
import sys

def test_no_torch():
    assert "pytest_fusepass" in sys.modules and "torch" not in sys.modules
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(source):
        (tmp_path / "test_users.py").write_text(source)
        command = "-m", "pytest", "-p", "pytest_fusepass"
        return python(*command, cwd=tmp_path, check=False, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout

    return run


def test_a_run_that_does_not_use_the_fixture_imports_no_torch(run_pytest):
    assert "1 passed" in run_pytest(DOES_NOT)


def test_the_fixture_is_fresh_and_a_wrong_count_explains_itself(run_pytest):
    output = run_pytest(USES_IT)
    assert "1 failed, 2 passed" in output, output
    assert "E fusepass.gemm_epilogue 2 1 <-" in " ".join(output.split())
    assert "not fused: no activation or arithmetic follows" in output
    assert "counts.py" not in output, "the failure should point at the user's line"
    assert "torch.__trace" not in output
