"""Present a result to people: a verdict on its accuracy, the data of its charts, and the HTML report."""
