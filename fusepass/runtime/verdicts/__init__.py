"""Checks each kernel on the user's device, and keeps the verdicts. docs/choosing.md has the rules."""
