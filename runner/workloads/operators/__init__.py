"""Single operators, with their shapes and inputs."""
