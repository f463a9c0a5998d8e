"""Says what fused and why the rest did not: as rows, as a table and as a drawing."""
