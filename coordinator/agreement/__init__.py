"""`--agreement`: a cheap stage answers the rows that it is sure of, and a sample certifies how often it is right."""
