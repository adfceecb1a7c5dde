"""The figures of one benchmark run, and their JSON form. Does not import TensorFlow."""

import dataclasses
import json
import pathlib

PEERS = ("stock", "xla", "jax")


@dataclasses.dataclass
class Measurement:
    """One engine on one case. `seconds` is None if it failed or gave other values than stock."""

    seconds: float | None = None
    first_call: float = 0
    peak_bytes: int | None = None
    error: str | None = None


@dataclasses.dataclass
class Result:
    suite: str
    algorithm: str
    size: str
    flops: float
    engines: dict[str, Measurement]

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.algorithm}/{self.size}"

    @property
    def default_engine(self) -> str:
        """The engine that a user gets without options."""
        return "sluice" if "sluice" in self.engines else "enabled"

    def seconds(self, engine: str) -> float | None:
        """The time of one call. The engine "peer" is the fastest of stock, XLA and JAX."""
        if engine == "peer":
            all_ran = self.suite == "uncompilable" or self.engines.keys() >= set(PEERS)
            return min(filter(None, map(self.seconds, PEERS))) if all_ran else None
        return self.engines.get(engine, Measurement()).seconds

    def speedup(self, engine: str, baseline: str) -> float | None:
        ours, theirs = self.seconds(engine), self.seconds(baseline)
        return theirs / ours if ours and theirs else None


@dataclasses.dataclass
class Run:
    machine: str
    peak_flops: float | None
    results: list[Result]

    def save(self, path: pathlib.Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: pathlib.Path) -> "Run":
        run = cls(**json.loads(path.read_text()))
        run.results = [Result(**fields) for fields in run.results]  # type: ignore[arg-type]
        for result in run.results:
            result.engines = {k: Measurement(**v) for k, v in result.engines.items()}  # type: ignore[arg-type]
        return run
