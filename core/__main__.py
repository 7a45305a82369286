"""`python -m ssdserve`."""

from importlib import import_module

if __name__ == "__main__":
    import_module("ssdserve.scripts.main").main(prog_name="ssdserve")
