"""Everything above the back ends: choice, verification, chunks, the guard and the report."""
