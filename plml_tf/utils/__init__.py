"""File, logging, seeding and hardware utilities."""
