"""Sources to samples: folders, tables, image decoding and splits."""
