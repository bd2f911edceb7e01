"""Tools in three layers: plain functions, their definitions, and an agent's registry of them."""
