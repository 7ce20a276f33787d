"""What takes the place of a `TPUClusterResolver` that was set aside."""

from tpu_magic.connection import connect, describe_devices


class Resolver:
    """Answers, truthfully, what old notebooks print about their TPU. It is also its own spec."""

    def master(self) -> str:
        runtime = connect()
        return f"({'no TPU: ' * (runtime.kind != 'tpu')}{describe_devices(runtime)})"

    get_master = master

    def cluster_spec(self) -> "Resolver":
        return self

    def as_dict(self) -> dict[str, list[str]]:
        return {"worker": [self.master()]}

    def num_accelerators(self) -> dict[str, int]:
        runtime = connect()
        return {"TPU": runtime.replicas if runtime.kind == "tpu" else 0}

    def __repr__(self) -> str:
        return self.master()
