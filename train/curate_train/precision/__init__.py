"""Number formats for weights and arithmetic."""
