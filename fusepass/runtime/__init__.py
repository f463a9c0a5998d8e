"""What every target shares: describing a call, caching its plan, and running a loss in chunks."""
