"""Rendering of preformatted tables as text, HTML, documents and spreadsheets."""
