"""What `rankone check`, `rankone bench` and the recipes share. It needs torch alone."""
