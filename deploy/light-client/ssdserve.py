"""`import ssdserve` for the light client. Python prefers a folder to a file of the same name, so
where the full package is installed too, this never runs."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

spec = spec_from_file_location(
    "ssdserve", Path(__file__).with_name("ssdserve_client") / "ssdserve" / "__init__.py"
)
sys.modules["ssdserve"] = package = module_from_spec(spec)
spec.loader.exec_module(package)
absent = {
    name
    for home, names in package._HOMES.items()
    if home.startswith(("video.", "server."))
    for name in names
}
package.__all__ = [name for name in package.__all__ if name not in absent]
public_name = package.__getattr__


def client_name(name: str) -> object:
    if name in absent:
        raise ImportError(f"{name} needs the full package, ssdserve; this is ssdserve-client")
    return public_name(name)


package.__getattr__ = client_name
