"""Running the rows of a file or a DataFrame through the models, and writing their results."""
