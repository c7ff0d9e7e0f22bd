"""Our own ops for Llama-style models, and how they go into a Hugging Face model."""
