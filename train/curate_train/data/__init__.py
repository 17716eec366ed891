"""Loaders. An order is computed on row numbers alone, and rows are read only when their turn is near."""
