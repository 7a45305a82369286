"""The bundles that a server should hold, read from disk at start and again at each reload."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ssdserve.errors import SetupError
from ssdserve.info import LoadFailure
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.layout import Location, find_bundles
from ssdserve.models.bundle.store import load_bundle


@dataclass(frozen=True, eq=False, kw_only=True)
class NumberedBundle(Bundle):
    """One version of a model. Its manifest is renamed to `det@2`, so that each message about the
    bundle says which version it means."""

    model: str
    number: int
    digest: str  # the hash of the bundle as it is stored


LocatedBundle = tuple[Location, Bundle]


@dataclass(frozen=True)
class ModelSet:
    entries: tuple[LocatedBundle, ...] = ()
    failures: tuple[LoadFailure, ...] = ()
    default_model: str | None = None
    default_was_named: bool = False  # by the user; otherwise it was once the only model

    @property
    def bundles(self) -> tuple[Bundle, ...]:
        return tuple(bundle for _, bundle in self.entries)

    @property
    def names(self) -> list[str]:
        """One for each bundle, such as `faces` or `det@2`."""
        return [bundle.manifest.name for bundle in self.bundles]

    @property
    def versions(self) -> list[str]:
        """One hash for each bundle, which covers its name."""
        return [bundle.version for bundle in self.bundles]

    def default(self, wanted: str | None) -> str | None:
        return wanted or self.default_model

    def reverted(self, name: str, cause: str, previous: "ModelSet") -> "ModelSet":
        """Puts a bundle that would not run back as it was, or leaves it out if it is new."""
        before = dict(previous.entries)
        entries = [
            (location, before[location] if bundle.manifest.name == name else bundle)
            for location, bundle in self.entries
            if bundle.manifest.name != name or location in before
        ]
        return previous.followed_by(entries, [*self.failures, LoadFailure(name, cause)])

    def followed_by(
        self, entries: Sequence[LocatedBundle], failures: Sequence[LoadFailure]
    ) -> "ModelSet":
        """A model stays in service if its only remaining version failed to load. So does the
        default model, unless it was the server's only one and was exchanged for one other."""
        for failure in failures:
            model = failure.model.rpartition("@")[0]
            if not _called(model, entries):
                entries = _with(_called(model, self.entries), entries)
        models, default = _models(entries), self.default_model
        exchanged = len(_models(self.entries)) <= 1 and not self.default_was_named
        if len(models) == 1 and (default is None or exchanged):
            default = models[0]
        elif default is not None and not _called(default, entries):
            kept = _called(default, self.entries)
            entries, folder = _with(kept, entries), kept[0][0].model_folder
            cause = (
                f"{folder} no longer holds the default model, which keeps serving until a restart"
            )
            failures = [*failures, LoadFailure(default, cause)]
        return ModelSet(tuple(entries), tuple(failures), default, self.default_was_named)


def load_models(sources: Sequence[Path], default_model: str | None) -> ModelSet:
    """At start there is nothing older to fall back on, so any fault is an error."""
    models = reload_models(sources, ModelSet())
    if models.failures:
        raise SetupError("\n".join(failure.message for failure in models.failures))
    if default_model is None:
        return models
    if not _called(default_model, models.entries):
        raise SetupError(f"--default-model {default_model} is not among {', '.join(models.names)}")
    return replace(models, default_model=default_model, default_was_named=True)


def read_in_background(sources: Sequence[Path], previous: ModelSet) -> Future[ModelSet]:
    """Large bundles and slow disks must not keep the supervisor from watching its children."""
    reading: Future[ModelSet] = Future()
    threading.Thread(
        target=lambda: reading.set_result(reload_models(sources, previous)), daemon=True
    ).start()
    return reading


def reload_models(sources: Sequence[Path], previous: ModelSet) -> ModelSet:
    """A bundle that no longer loads keeps its previous content, and is listed as a failure."""
    before = dict(previous.entries)
    entries: list[LocatedBundle] = []
    failures = []
    try:
        found = dict.fromkeys(each for source in sources for each in find_bundles(source, before))
    except OSError as error:
        return replace(previous, failures=(LoadFailure("", f"cannot list the models: {error}"),))
    # Models that are serving come first, so that a newcomer cannot take one's name.
    folders = {location.model_folder for location in before}
    for location in sorted(found, key=lambda each: each.model_folder not in folders):
        bundle = before.get(location)
        try:
            bundle = _load(location)
        except Exception as error:  # parsers raise every type there is on damaged files
            known = isinstance(error, SetupError)
            cause = str(error) if known else f"cannot load {location.path}: {error!r}"
            failures.append(LoadFailure(bundle.manifest.name if bundle else _name(location), cause))
        if bundle is None:
            continue
        if rival := _rival(location, bundle, entries):
            name = _model(bundle)
            clash = f"{location.path} and {rival.path} both hold a model named {name!r}"
            failures.append(LoadFailure(name, clash))
        else:
            entries.append((location, bundle))
    if not entries:
        places = ", ".join(map(str, sources))
        cause = f"there is no model bundle in {places}. `ssdserve import` makes one."
        return replace(previous, failures=tuple(failures) or (LoadFailure("", cause),))
    return previous.followed_by(entries, failures)


def _load(location: Location) -> Bundle:
    bundle = load_bundle(location.path)
    if not location.numbered:
        return bundle
    return NumberedBundle(
        msgspec.structs.replace(bundle.manifest, name=_name(location)),
        bundle.anchors,
        bundle.network,
        model=location.model_name,
        number=location.number,
        digest=bundle.version,
    )


def _name(location: Location) -> str:
    return f"{location.model_name}@{location.number}" if location.numbered else location.path.name


def _model(bundle: Bundle) -> str:
    return bundle.model if isinstance(bundle, NumberedBundle) else bundle.manifest.name


def _models(entries: Sequence[LocatedBundle]) -> list[str]:
    return list(dict.fromkeys(_model(bundle) for _, bundle in entries))


def _called(name: str, entries: Sequence[LocatedBundle]) -> list[LocatedBundle]:
    """`det` selects all of that model's versions, and `det@2` one of them."""
    return [entry for entry in entries if name in (_model(entry[1]), entry[1].manifest.name)]


def _rival(location: Location, bundle: Bundle, entries: Sequence[LocatedBundle]) -> Location | None:
    """Where a bundle that already has this one's name is. Only a folder's versions share one."""
    same_model = _called(_model(bundle), entries)
    elsewhere = [each for each in same_model if each[0].model_folder != location.model_folder]
    rivals = elsewhere or _called(bundle.manifest.name, entries)
    return rivals[0][0] if rivals else None


def _with(kept: Sequence[LocatedBundle], entries: Sequence[LocatedBundle]) -> list[LocatedBundle]:
    """Puts earlier entries back, in place of any that they would clash with."""
    return [*kept, *(e for e in entries if e[0] not in dict(kept) and not _rival(*e, kept))]
