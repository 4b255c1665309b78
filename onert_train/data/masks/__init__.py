"""Images with masks, which give each pixel a class."""
