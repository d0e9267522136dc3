"""Deep-search agents and their training. docs/tutorial.md gives the reading order."""
