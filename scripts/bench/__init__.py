"""`ssdserve bench`. Each suite is a module with `run(setup: Setup) -> Iterator[Row]`."""
