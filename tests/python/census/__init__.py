"""Routes public architectures, and checks each route against a trace of the forward pass."""
