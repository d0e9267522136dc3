"""Around a run: building its objects, and its folder, checkpoints and metrics."""
