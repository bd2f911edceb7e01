"""The three-way merge of snapshots. `ours` and `theirs` both began as `base`, and `ours` gets the result."""
