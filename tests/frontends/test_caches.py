"""Processes that share Inductor's cache each run their own code, and report it on a cache hit too."""

import json
import shutil

import pytest

from tests.helpers import ROOT, python

SCRIPT = """
import json, sys, torch, fusepass
from torch._dynamo.utils import counters

def step(x, w, v):
    return torch.nn.functional.gelu(x @ w) @ v

no_gelu = [pattern for pattern in fusepass.DEFAULT_PATTERNS if pattern.name != "gelu"]
ours = {"backend": "fusepass", "options": {"fusepass.always": True}}
setups = {"plain": {}, "ours": ours}
setups["no gelu"] = ours | {"options": ours["options"] | {"fusepass.patterns": no_gelu}}
for name in sys.argv[1:]:
    torch.compiler.reset()
    counters.clear()
    args = [torch.randn(20, 20, requires_grad=True) for _ in range(3)]
    found = torch.autograd.grad(torch.compile(step, **setups[name])(*args).sum(), args)
    torch.testing.assert_close(found, torch.autograd.grad(step(*args).sum(), args), atol=1e-3, rtol=1e-3)
    # Whether a bare product is taken depends on the CPU.
    fused = [row["fused"] for row in fusepass.backend_report() if row["fused"] not in (None, "matmul")]
    print(json.dumps([fused, bool(counters["inductor"]["fxgraph_cache_hit"])]))
"""


@pytest.mark.slow
def test_the_cache_tells_setups_and_sources_apart(tmp_path):
    shutil.copytree(ROOT / "fusepass", tmp_path / "fusepass")
    environment = {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": "",
        "TRITON_INTERPRET": "0",
    }

    def run(*setups):
        return [
            json.loads(line)
            for line in python("-c", SCRIPT, *setups, cwd=tmp_path, **environment).stdout.splitlines()
        ]

    fused = ["matmul+gelu", "matmul+gelu_grad"]
    assert run("plain", "ours", "no gelu") == [[[], False], [fused, False], [[], False]]
    assert run("no gelu", "ours", "plain") == [[[], True], [fused, True], [[], True]]
    with open(tmp_path / "fusepass" / "patterns" / "region" / "growth.py", "a") as source:
        source.write("# edited\n")
    assert run("ours") == [[fused, False]]
