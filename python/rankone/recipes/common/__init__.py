"""What the other folders share: settings, presets, devices, errors and safe writing."""
