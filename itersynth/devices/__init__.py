"""What makes each kind of device fast. The model computes the same without it."""
