"""The operations, a module per family: attributes, shape rule and gradient rule together."""
