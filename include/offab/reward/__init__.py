"""The reward model: its features, its cross-fitted regression, and position bias."""
