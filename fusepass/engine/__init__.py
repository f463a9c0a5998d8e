"""The pass engine. Patterns say what could fuse; the engine checks that it is safe, and rewrites."""
