"""One module a command. Each has `main(args)`, which may return an exit code."""
