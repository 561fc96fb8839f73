"""What every other folder uses: settings, presets, errors and safe writing. It needs no torch."""
