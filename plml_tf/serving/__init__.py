"""Export formats, and prediction with an exported model."""
