"""What a training loop reports."""
