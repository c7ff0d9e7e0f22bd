"""The typed records, and how result.json is written, read and packed. Never imports torch."""
