"""The one training loop. It knows no particular objective or adapter."""
