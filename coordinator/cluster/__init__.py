"""Many workers, on Ray. Import `pool` and `service` only after `connection.load_ray`."""
