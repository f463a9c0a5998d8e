"""The printed report."""

import torch
from torch import nn

import fusepass
from fusepass.report.rows import Row
from tests.helpers import export, mlp, randn


def row(**values):
    plain = {"graph": "forward", "shapes": [[4, 8], [8, 8]], "dtype": "float32", "bytes": 0}
    return dict.fromkeys(Row.__annotations__) | plain | values


def lines(report):
    return [" ".join(line.split()) for line in str(report).splitlines()]


def test_layers_fold_and_products_with_nothing_to_gain_are_counted():
    report = fusepass.explain(export(nn.Sequential(*(mlp() for _ in range(12))), torch.randn(4, 16)))
    assert lines(report)[:3] == ["Fused:", "matmul+bias+gelu", "forward *.0 4x16 @ 16x32 float32 12 times"]
    assert lines(report)[4].startswith("12 products have nothing to fuse")
    assert len(lines(report)) == 7
    assert len(report) == 24 and report.full().count("4x16 @ 16x32") == 12


def test_misses_are_ranked_by_their_bytes():
    def model(x, narrow, wide):
        return (
            torch.lgamma(x @ narrow),
            (x @ wide).mT.relu(),
            x @ wide,
            nn.functional.layer_norm(x @ narrow, (2,)),
        )

    report = fusepass.explain(export(model, *randn((4, 8), (8, 2), (8, 64), dtype=torch.float16)))
    assert [each["bytes"] for each in report] == [2 * 4 * 2 * 2, 2 * 4 * 64 * 2, 0, 0]
    assert lines(report)[1].startswith("1.0 KiB: aten.mT rearranges")
    assert lines(report)[3].startswith("32 bytes: fused kernels cannot compute aten.lgamma")


def test_no_advice_is_given_that_nobody_could_follow():
    def model(x, w, angles):
        q, k, v = ((x @ w).view(4, 2, 4) for _ in range(3))
        k, v = k.transpose(0, 1), v.transpose(0, 1)
        return q * q.pow(2).mean(-1, keepdim=True).rsqrt(), k * angles + k.flip(-1) * angles, v * 2

    norm, rotary, scaled = fusepass.explain(export(model, *randn((4, 8), (8, 8), (4, 4))))
    assert all("as in a rotary embedding" in each["reason"] and not each["bytes"] for each in (norm, rotary))
    assert scaled["reason"].endswith("apply those first") and scaled["bytes"]


def test_a_size_that_depends_on_data_is_still_a_miss():
    report = fusepass.explain(export(lambda x, w: (x[x[:, 0] > 0] @ w).lgamma(), *randn((4, 8), (8, 8))))
    assert report[0]["bytes"] is None and lines(report)[1].startswith("unknown size: ")


def test_a_smaller_fusion_does_not_hide_a_miss():
    def model(x, w):
        logits = (x @ w).tanh()
        return logits.softmax(0)

    report = fusepass.explain(export(model, *randn((4, 8), (8, 8))))
    assert (report[0]["fused"], report[0]["reason"], report[0]["bytes"]) == ("matmul+tanh", None, 256)
    assert "dimension" in report[0]["why_not_more"]
    assert "256 bytes: only matmul+tanh fused: " in str(report) and "no more fused: " in report.full()


def test_any_report_fits_the_width_and_says_what_it_leaves_out():
    long = {"graph": "backward " + "g" * 90, "source": "s" * 200 + ":1", "shapes": [["s0*s1"] * 9] * 2}
    report = fusepass.Report(
        row(module="m\x1b" * (90 + n % 5), reason=f"{'x' * 200} why {n // 5}", bytes=n + 1, **long)
        for n in range(50)
    )
    text = str(report)
    assert max(map(len, text.splitlines())) <= 120 and "\x1b" not in text
    assert text.index("why 9") < text.index("why 4") and "why 3" not in text
    assert text.count("and 1 more\n") == 6 and "and 20 more; report.full() or --full shows all" in text


def test_times_and_failed_kernels_are_shown():
    timed = {"microseconds": 80.2, "rival": "Inductor", "rival_microseconds": 1200.0, "timed_at": "M=4"}
    report = fusepass.Report([row(fused="matmul+relu", failure="hopper: wrong result", **timed)] * 2)
    report.append(row(graph="at run time", reason="wide: no memory", failure="wide: no memory"))
    for text in str(report), report.full():
        assert text.endswith("2 of 2 matrix products fused") and "nothing to gain" not in text
        assert "\n  wide: no memory" in text
        assert "timed at M=4, the fused kernel takes 0.0802 ms and Inductor 1.2 ms" in text
        assert text.count("hopper: wrong result") == 1
