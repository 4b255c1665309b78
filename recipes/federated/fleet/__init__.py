"""The Flower app. With the pyproject.toml beside this folder, it is all that a deployment needs."""
