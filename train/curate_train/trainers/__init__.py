"""The named trainers: thin constructors over the loop and an objective."""
