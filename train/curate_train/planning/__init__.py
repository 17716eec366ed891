"""What a run would hold in memory, from a model's config alone, and the fastest settings that fit."""
