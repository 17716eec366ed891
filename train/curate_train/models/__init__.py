"""Loading and exporting models with their tokenizers."""
