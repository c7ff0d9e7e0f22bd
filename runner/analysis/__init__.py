"""From records to answers: MFU, bounds, losses, findings and significance. Never imports torch."""
