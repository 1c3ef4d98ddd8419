"""Click sessions, and offline ranking metrics of any recommender on them. Needs no PyTorch."""
