"""onert's nnpackage: model files, and a manifest that connects them."""
