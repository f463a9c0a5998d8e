"""The epilogue language: small immutable programs over a product's accumulator."""
