"""`rankone train`: one run, from its batches and optimizer to its folder."""
