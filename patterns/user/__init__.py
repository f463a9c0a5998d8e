"""Users' own activations and fusions."""
