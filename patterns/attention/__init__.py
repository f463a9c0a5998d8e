"""Attention on a CPU. These patterns depend on the device, so only the backend and packages use them."""
