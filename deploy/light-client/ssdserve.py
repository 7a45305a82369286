"""`import ssdserve` for the light client, which gives way to the full package if there is one.

Python prefers a folder to a file of the same name, so after an ordinary install of the full package
this file never runs. An editable install is searched later than this file, so we look for it here.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

site = Path(__file__).resolve().parent
light = site / "ssdserve_client"
elsewhere = [entry for entry in sys.path if Path(entry).resolve() not in (site, light)]
found = (finder.find_spec("ssdserve", elsewhere) for finder in sys.meta_path)
# A folder without __init__.py, such as a clone, has no origin.
full = next((s for s in found if s and s.origin and s.submodule_search_locations), None)

spec = full or spec_from_file_location("ssdserve", light / "ssdserve" / "__init__.py")
sys.modules["ssdserve"] = package = module_from_spec(spec)
spec.loader.exec_module(package)

if not full:
    absent = {
        name
        for home, names in package._HOMES.items()
        if home.startswith(("video.", "server."))
        for name in names
    }
    public_name = package.__getattr__

    def client_name(name: str) -> object:
        if name in absent:
            raise ImportError(f"{name} needs the full package, ssdserve; this is ssdserve-client")
        return public_name(name)

    package.__all__ = [name for name in package.__all__ if name not in absent]
    package.__getattr__ = client_name
