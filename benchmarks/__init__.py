"""Outlast, its peers and the floors, measured side by side. See benchmarks/README.md."""
