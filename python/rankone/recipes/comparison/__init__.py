"""`rankone compare`: a learning-rate search and several seeds for each optimizer, and a report."""
