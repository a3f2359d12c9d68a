"""What a confounder that was not measured could do to an estimate."""
