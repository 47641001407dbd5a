"""A result for people to read: a verdict, the numbers of its charts, and the HTML page."""
