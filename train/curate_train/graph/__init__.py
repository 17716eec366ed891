"""A model as a graph: cut down to the outputs that are needed, or compiled."""
