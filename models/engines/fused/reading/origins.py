"""Which of the graph's values each tensor holds. A bundle's int8 scales are named by those."""

from collections.abc import Mapping

from ssdserve.models.engines.fused.reading.views import Value, View, Views
from ssdserve.models.engines.fused.tensors import Tensor


def find_origins(views: Views, values: Mapping[str, Value]) -> dict[Tensor, frozenset[str]]:
    """A tensor is all or part of the first value that holds it. A copy has the origins of what it
    copies, and a step within one operator has none."""
    origins: dict[Tensor, frozenset[str]] = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            origins.setdefault(value, frozenset([name]))
        elif isinstance(value, View) and (newest := value.numbers.max(initial=-1)) >= 0:
            for tensor in () if views.owner(newest) in origins else views.locate(value.numbers):
                origins.setdefault(tensor, frozenset([name]))
    for copy in views.copies:
        sources = views.makers[copy].reads
        if sources and copy not in origins and all(each in origins for each in sources):
            origins[copy] = frozenset().union(*map(origins.__getitem__, sources))
    return origins
