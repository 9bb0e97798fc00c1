"""How messages travel: JSON lines, frames and sockets."""
