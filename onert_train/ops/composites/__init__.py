"""What importers share: operators of the file formats, expressed through the IR's few operations."""
