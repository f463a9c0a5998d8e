"""The benchmarks: `python -m bench` for the kernels, `python -m bench.pass_time` for the pass."""
