"""`duoscore serve`: the HTTP routes, the ZMQ front and the metrics."""
