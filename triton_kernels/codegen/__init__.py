"""Prints an epilogue as the Triton function that every kernel calls on its tiles."""
