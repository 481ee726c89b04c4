"""Terminal tables and HTML pages. Every function takes data and returns text."""
