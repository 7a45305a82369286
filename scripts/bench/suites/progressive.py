"""Progressive JPEG through gRPC: its own rate, and what it costs other callers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.suites.cost import median_ms
from ssdserve.scripts.bench.through_grpc import beside_dali, describe, harness_for, measure
from ssdserve.scripts.bench.workloads import as_progressive, web_mix
from ssdserve.scripts.loadtest.plan import Load
from ssdserve.scripts.local_server import local_server

_TWELVE_MEGAPIXELS = 4000, 3000


def run(setup: Setup) -> Iterator[Row]:
    seconds = setup.seconds / 2
    load = Load(72 if setup.on_gpu else 4, None, 12, True, seconds, min(seconds, 0.6))
    with TemporaryDirectory() as folder:
        progressive = as_progressive(setup.standard, Path(folder))
        large = as_progressive(setup.standard[:8], Path(folder), _TWELVE_MEGAPIXELS)
        workloads = {"progressive": progressive, "web mix": web_mix(setup.standard, progressive)}
        with local_server(*setup.server_flags) as server:
            steps = {}
            for name, photos in {**workloads, "standard": setup.standard}.items():
                with harness_for(server.address, photos) as harness:
                    steps[name] = measure(harness, load)
            alone = median_ms(server.address, setup.standard, seconds / 2)
            with harness_for(server.address, large, 1) as harness, ThreadPoolExecutor() as threads:
                harness.run(Load(1, seconds=0.1, warmup=0))
                other = threads.submit(measure, harness, Load(1, seconds=seconds, warmup=0))
                beside = median_ms(server.address, setup.standard, seconds)
                note = f"the other caller got {other.result().images_per_second:.0f} images/s"
        case = "One image at a time beside a caller of 12-megapixel progressive photos, median"
        yield Row(case, "ms", beside, "alone", alone, note)
        standard = steps["standard"].images_per_second
        cases = {}
        for name, photos in workloads.items():
            case, rate = f"Through gRPC, {name}", steps[name].images_per_second
            yield Row(case, "images/s", rate, "standard", standard, describe(steps[name]))
            cases[case] = rate, photos
        yield from beside_dali(cases, setup)
