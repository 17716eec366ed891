"""Running a transformers model on sequences laid end to end."""
