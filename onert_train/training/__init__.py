"""What users call: loading, sessions, trainers and gradient checks."""
