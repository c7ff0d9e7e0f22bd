"""torch.compile by region, piece or artifact, with its cache and its timeline."""
