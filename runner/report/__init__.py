"""Draws records and findings: terminal, HTML, Markdown and CSV. Never imports torch."""
