"""What the registry reports, and how it reaches receivers."""
