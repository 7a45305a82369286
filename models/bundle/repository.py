"""The bundles that a server should hold, read from disk at start and again at each reload."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.info import LoadFailure
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.store import ANCHORS, MANIFEST, NETWORK, load_bundle


@dataclass(frozen=True)
class ModelSet:
    entries: tuple[tuple[Path, Bundle], ...] = ()
    failures: tuple[LoadFailure, ...] = ()
    default_model: str | None = None
    default_was_named: bool = False  # by the user; else it is default for having been alone

    @property
    def bundles(self) -> tuple[Bundle, ...]:
        return tuple(bundle for _, bundle in self.entries)

    @property
    def names(self) -> list[str]:
        return [bundle.manifest.name for bundle in self.bundles]

    @property
    def versions(self) -> list[str]:
        return [bundle.version for bundle in self.bundles]

    def default(self, wanted: str | None) -> str | None:
        return wanted or self.default_model

    def reverted(self, model: str, cause: str, previous: "ModelSet") -> "ModelSet":
        """With a model that would not run put back as it was, or left out if it is new."""
        before = dict(previous.entries)
        entries = [
            (path, before[path] if bundle.manifest.name == model else bundle)
            for path, bundle in self.entries
            if bundle.manifest.name != model or path in before
        ]
        return previous.followed_by(entries, [*self.failures, LoadFailure(model, cause)])

    def followed_by(
        self, entries: Sequence[tuple[Path, Bundle]], failures: Sequence[LoadFailure]
    ) -> "ModelSet":
        """The default stays the default, and stays in service. Only a server's one model can hand
        that place on, by being exchanged for one other."""
        names, default = [bundle.manifest.name for _, bundle in entries], self.default_model
        exchanged = len(self.entries) <= 1 and not self.default_was_named
        if len(names) == 1 and (default is None or exchanged):
            default = names[0]
        elif default is not None and default not in names:
            path, _ = kept = self.entries[self.names.index(default)]
            entries = [kept, *(entry for entry in entries if entry[0] != path)]
            cause = f"{path} no longer holds the default model, which keeps serving until a restart"
            failures = [*failures, LoadFailure(default, cause)]
        return ModelSet(tuple(entries), tuple(failures), default, self.default_was_named)


def load_models(sources: Sequence[Path], default_model: str | None) -> ModelSet:
    """At start nothing older can stand in, so any fault is an error."""
    models = reload_models(sources, ModelSet())
    if models.failures:
        raise SetupError("\n".join(failure.message for failure in models.failures))
    if default_model is None:
        return models
    if default_model not in models.names:
        raise SetupError(f"--default-model {default_model} is not among {', '.join(models.names)}")
    return replace(models, default_model=default_model, default_was_named=True)


def read_in_background(sources: Sequence[Path], previous: ModelSet) -> Future[ModelSet]:
    """Large bundles and slow disks must not keep the supervisor from its children."""
    reading: Future[ModelSet] = Future()
    threading.Thread(
        target=lambda: reading.set_result(reload_models(sources, previous)), daemon=True
    ).start()
    return reading


def reload_models(sources: Sequence[Path], previous: ModelSet) -> ModelSet:
    """A bundle that no longer loads keeps its previous content, and is listed as a failure."""
    before = dict(previous.entries)
    entries: dict[str, tuple[Path, Bundle]] = {}
    failures = []
    try:
        paths = dict.fromkeys(_bundle_paths(sources, before))
    except OSError as error:
        return replace(previous, failures=(LoadFailure("", f"cannot list the models: {error}"),))
    # What serves already comes first, so that a newcomer cannot take its name.
    for path in sorted(paths, key=lambda path: path not in before):
        bundle = before.get(path)
        try:
            bundle = load_bundle(path)
        except Exception as error:  # parsers raise every type there is on damaged files
            cause = (
                str(error) if isinstance(error, SetupError) else f"cannot load {path}: {error!r}"
            )
            failures.append(LoadFailure(bundle.manifest.name if bundle else path.name, cause))
        if bundle is None:
            continue
        name = bundle.manifest.name
        if entries.setdefault(name, (path, bundle))[0] != path:
            clash = f"{path} and {entries[name][0]} both hold a model named {name!r}"
            failures.append(LoadFailure(name, clash))
    if not entries:
        cause = f"there is no model bundle in {', '.join(map(str, sources))}"
        return replace(previous, failures=tuple(failures) or (LoadFailure("", cause),))
    return previous.followed_by(list(entries.values()), failures)


def _bundle_paths(sources: Sequence[Path], before: dict[Path, Bundle]) -> Iterator[Path]:
    """An empty folder is a copy under way or a volume not mounted, and removes no model."""
    for source in sources:
        if _is_bundle(source) or (source.exists() and (source in before or not source.is_dir())):
            yield source
        elif source.exists():
            # A folder of bundles; hidden entries are imports under way, or a volume's links.
            found = [p for p in sorted(source.glob("[!.]*")) if _is_bundle(p) or p in before]
            yield from found or (path for path in before if path.parent == source)


def _is_bundle(path: Path) -> bool:
    return any((path / name).exists() for name in (MANIFEST, ANCHORS, NETWORK))
