"""Pure functions of tensors. They import only torch."""
