"""Fine-tune the model file you deploy, on the device that runs it."""
