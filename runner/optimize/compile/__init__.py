"""torch.compile by region, piece or artifact, with its cache and its timeline. `model.compile_model` is the way in."""
