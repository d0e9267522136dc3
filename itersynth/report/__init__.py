"""report.html: why a run learned, or why an episode failed. A first reading can skip it."""
