"""One table of cases and one runner, for `python -m bench` and the commands `demo`, `check` and `bench`."""
