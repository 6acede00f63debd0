"""What a step computes: its loss, its optimiser and its arithmetic."""
