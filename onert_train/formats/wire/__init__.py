"""FlatBuffers and protocol buffers, read in place from a mapped file and written with unknown fields kept."""
