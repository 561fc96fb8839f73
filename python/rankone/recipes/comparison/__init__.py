"""`rankone compare`: a search and several seeds for each optimizer, and a report."""
