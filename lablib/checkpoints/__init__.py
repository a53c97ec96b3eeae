"""Files: the hub, the one reader of pretrained weights, saving, resuming and exporting."""
