"""Transfer learning for any torch module: freeze a part, replace the head, and train the rest."""
