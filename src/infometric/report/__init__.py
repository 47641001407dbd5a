"""A result for people to read: a verdict, charts, and the HTML page that holds them."""
