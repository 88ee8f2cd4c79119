"""Text for a model or a fit: overviews, the methods paragraph and the HTML report."""
