"""The fused ops on DTensors."""
