"""The parent process: it fetches the models, spawns the worker and talks to it."""
